//! The scheduler over a made-up model, whose cache holds a digest of the tokens up to each slot. A query that sees a
//! wrong key or starts from a wrong state shows at once.

use super::*;
use fastrand::Rng;
use std::collections::HashSet;

const PAGE: usize = 4;
const DENSE: Geometry = Geometry { page: PAGE, window: None, is_recurrent: false };
const KINDS: [Geometry; 4] = [
    DENSE,
    Geometry { window: Some(10), ..DENSE },
    Geometry { is_recurrent: true, ..DENSE },
    Geometry { window: Some(3), is_recurrent: true, ..DENSE },
];

/// For each length from 0 on.
fn digests(adapter: usize, tokens: &[u32]) -> Vec<u64> {
    let mut all = vec![adapter as u64 + 1];
    tokens.iter().for_each(|&token| all.push(Rng::with_seed(all[all.len() - 1] ^ u64::from(token)).u64(..)));
    all
}

/// The model's next `count` tokens.
fn reply(adapter: usize, tokens: &[u32], count: usize) -> Vec<u32> {
    let mut all = tokens.to_vec();
    (0..count).for_each(|_| all.push(digests(adapter, &all)[all.len()] as u32 % 5));
    all.split_off(tokens.len())
}

struct Simulation {
    /// A job is the length at which the sequence ends.
    scheduler: Scheduler<usize>,
    memory: [Vec<u64>; 3],
    /// The sizes past which growing fails.
    room: [usize; 3],
    read: usize,
}

impl Simulation {
    fn new(geometry: Geometry, tokens: usize, room: [usize; 3]) -> Self {
        let budget = Budget { tokens, sequences: tokens.min(6), prompts_first: false, tile: 3 };
        let bounds = room.map(|room| Bounds { first: 2, kept: room / 2, most: 2 * room });
        let memory = [PAGE, PAGE, 1].map(|unit| vec![0; 2 * unit]);
        Self { scheduler: Scheduler::new(budget, geometry, bounds), memory, room, read: 0 }
    }

    fn submit(&mut self, tokens: Vec<u32>, adapter: usize, reply: usize) {
        self.scheduler.waiting.push_back(Sequence::new(
            tokens.len() + reply,
            tokens,
            Variant { adapter, is_long: false },
        ));
    }

    fn next(&mut self) -> Next<usize> {
        self.scheduler.next(&mut |sizes| {
            let fits = sizes.iter().zip(self.room).all(|(&size, room)| size <= room);
            for ((memory, size), unit) in self.memory.iter_mut().zip(sizes).zip([PAGE, PAGE, 1]).filter(|_| fits) {
                memory.resize(size * unit, 0);
            }
            fits
        })
    }

    /// Writes all of a step's keys before any is read, as a layer does.
    fn compute(&mut self, pieces: &[Piece]) {
        let Self { scheduler: Scheduler { running, budget, cache, .. }, memory, .. } = self;
        assert!(pieces.iter().map(|piece| piece.tokens.len()).sum::<usize>() <= budget.tokens);
        let mut written = HashSet::new();
        for is_writing in [true, false] {
            for piece in pieces {
                let Sequence { holding: Holding { len, pages, present, .. }, tokens, variant, .. } =
                    &running[piece.sequence];
                assert_eq!(*variant, running[pieces[0].sequence].variant);
                let digests = digests(variant.adapter, &[&tokens[..*len], &piece.tokens].concat());
                let end = len + piece.tokens.len();
                let mut visit = |pool: usize, slot: usize, digest: u64| match is_writing {
                    true => {
                        assert!(written.insert((pool, slot)), "two tokens share a slot");
                        memory[pool][slot] = digest;
                    }
                    false => assert_eq!(memory[pool][slot], digest, "a wrong value in pool {pool}"),
                };
                for at in if is_writing { *len } else { 0 }..end {
                    visit(PAGES, pages[at / PAGE] as usize * PAGE + at % PAGE, digests[at + 1]);
                    if cache.geometry.window.is_some_and(|window| at + window > *len) {
                        let page = present.window[at / PAGE - present.skipped] as usize;
                        visit(WINDOW_PAGES, page * PAGE + at % PAGE, digests[at + 1]);
                    }
                }
                if cache.geometry.is_recurrent && is_writing {
                    let from = present.state.map_or(digests[0], |slot| memory[STATES][slot as usize]);
                    assert_eq!(from, digests[*len], "a wrong state");
                    assert!(written.insert((STATES, piece.state.unwrap() as usize)));
                    memory[STATES][piece.state.unwrap() as usize] = digests[end];
                }
            }
        }
    }

    fn finish(&mut self, pieces: &[Piece]) -> Vec<Sequence<usize>> {
        for piece in pieces {
            let own = &mut self.scheduler.running[piece.sequence];
            let chosen = reply(own.variant.adapter, &own.tokens, piece.rows.min(own.job - own.tokens.len()));
            let accepted = chosen.iter().zip(piece.draft()).take_while(|(a, b)| a == b).count();
            own.tokens.extend(chosen.iter().take(accepted + 1));
            self.read += piece.tokens.len();
            self.scheduler.commit(piece);
        }
        self.scheduler.remove(|own| own.tokens.len() == own.job)
    }

    /// Runs one request alone. Gives all its tokens, and how many of the prompt's were read.
    fn answer(&mut self, prompt: &[u32], adapter: usize, reply: usize) -> (Vec<u32>, usize) {
        self.submit(prompt.to_vec(), adapter, reply);
        self.read = 0;
        loop {
            let Next::Step(pieces) = self.next() else { panic!("it has room") };
            self.compute(&pieces);
            if let Some(done) = self.finish(&pieces).pop() {
                assert_eq!(self.read + 1 - reply, prompt.len() - done.cached.unwrap());
                return (done.tokens, self.read + 1 - reply);
            }
        }
    }

    fn assert_no_leak(&mut self) {
        let cache = &mut self.scheduler.cache;
        assert_eq!(cache.pages_in_use(), 0);
        while cache.evict(PAGES) {}
        assert!(cache.pools.iter().all(|pool| pool.free() == pool.size()));
    }
}

fn random_tokens(random: &mut Rng, count: usize) -> Vec<u32> {
    (0..count).map(|_| random.u32(..5)).collect()
}

#[test]
fn arrivals_cancellations_drafts_and_failures_leave_every_key_right_and_none_starves() {
    let (mut preemptions, mut cached) = (0, 0);
    for seed in 0..160 {
        let random = &mut Rng::with_seed(seed);
        // The longest sequence has 120 tokens and a draft, so the tightest room holds it and no more.
        let room = [[31, 9, 2], [40, 14, 4], [400, 100, 30]][seed as usize % 3];
        let mut simulation = Simulation::new(KINDS[seed as usize % 4], random.usize(1..=16), room);
        let (mut known, mut left, mut steps) = (vec![Vec::new()], 30, 0);
        while left > 0 || simulation.scheduler.running.len() + simulation.scheduler.waiting.len() > 0 {
            if left > 0 && random.u8(..4) == 0 {
                let mut prompt = random.choice(&known).unwrap().clone();
                prompt.truncate(if random.bool() { 70 } else { random.usize(..70) });
                let added = random.usize(usize::from(prompt.is_empty())..20);
                prompt.extend(random_tokens(random, added));
                known.push(prompt.clone());
                simulation.submit(prompt, random.usize(..5) / 4, random.usize(1..30));
                left -= 1;
            }
            let cancelled = random.usize(..1500);
            simulation.scheduler.remove(|own| own.job == cancelled);
            for own in simulation.scheduler.running.iter_mut().filter(|own| own.unread() <= 4) {
                own.draft = reply(own.variant.adapter, &own.tokens, random.usize(..4));
                own.draft.iter_mut().for_each(|token| *token += u32::from(random.u8(..4) == 0));
            }
            let mut pieces = match simulation.next() {
                Next::Step(pieces) => pieces,
                Next::Outgrown(own) => panic!("seed {seed}: {} tokens failed for others' sake", own.tokens.len()),
                Next::Idle => continue,
            };
            simulation.compute(&pieces);
            if random.u8(..200) == 0 {
                assert_eq!(simulation.scheduler.abort(&pieces).len(), pieces.len());
                continue;
            }
            if random.u8(..50) == 0 && pieces.iter().all(|piece| piece.rows <= 1) {
                // The step was started ahead, and a reply turns out to have ended.
                let end = random.choice(&simulation.scheduler.running).unwrap().job;
                let over = simulation.scheduler.withdraw(&mut pieces, |own| own.job == end);
                known.extend(over.into_iter().map(|own| own.tokens));
            } else if random.u8(..50) == 0 {
                // A stop string is found while the step runs, so nothing is chosen from its rows.
                let own = &mut simulation.scheduler.running[pieces[0].sequence];
                own.job = own.tokens.len();
            }
            for done in simulation.finish(&pieces) {
                let (prompt, found) = done.tokens.split_at(done.prompt);
                assert_eq!(found, reply(done.variant.adapter, prompt, found.len()), "seed {seed}");
                cached += done.cached.unwrap();
                known.push(done.tokens);
            }
            steps += 1;
            assert!(steps < 30 * 120 * 2, "seed {seed}: the sequences do not advance");
        }
        simulation.assert_no_leak();
        preemptions += simulation.scheduler.preemptions;
    }
    assert!(preemptions > 100 && cached > 10_000, "{preemptions} {cached}");
}

#[test]
fn a_new_turn_or_a_repeat_reads_only_its_tail() {
    for geometry in KINDS {
        let (mut simulation, random) = (Simulation::new(geometry, 32, [400, 60, 16]), &mut Rng::with_seed(1));
        let prompt = random_tokens(random, 301);
        let (chat, read) = simulation.answer(&prompt, 0, 41);
        assert_eq!(read, 301);
        // The reply's last token was never read.
        assert_eq!(simulation.answer(&[&chat[..], &[7; 9]].concat(), 0, 5).1, 1 + 9, "{geometry:?}");
        assert!(simulation.answer(&prompt, 0, 5).1 <= 2 * PAGE, "{geometry:?}");
        // Without the first reply's reasoning, and the token that opened it.
        assert!(simulation.answer(&[&prompt[..300], &[8; 9]].concat(), 0, 5).1 <= 9 + 2 * PAGE, "{geometry:?}");
        assert_eq!(simulation.answer(&prompt, 1, 5).1, 301, "another adapter");
        // The first to part from a prompt in its middle leaves a checkpoint for the second.
        simulation.answer(&[&prompt[..100], &[8; 30]].concat(), 0, 5);
        assert_eq!(simulation.answer(&[&prompt[..100], &[9; 30]].concat(), 0, 5).1, 30, "{geometry:?}");
        simulation.assert_no_leak();
    }
}

#[test]
fn a_long_sequence_keeps_few_windows() {
    let mut simulation = Simulation::new(KINDS[1], 16, [1000; 3]);
    simulation.answer(&random_tokens(&mut Rng::with_seed(2), 500), 0, 100);
    let pool = &simulation.scheduler.cache.pools[WINDOW_PAGES];
    // Of its 150 pages: the window at two lasting checkpoints, two passing ones, and the ends of the prompt and reply.
    assert!(pool.size() - pool.free() <= 6 * KINDS[1].window_pages());
}

#[test]
fn a_long_prompt_is_read_in_pieces_beside_a_reply() {
    let mut simulation = Simulation::new(DENSE, 8, [100; 3]);
    simulation.submit(vec![1], 0, 50);
    simulation.submit(vec![2; 30], 0, 1);
    for expected in [[1, 7], [1, 7], [1, 7], [1, 7], [1, 2]] {
        let Next::Step(pieces) = simulation.next() else { panic!("there is work") };
        assert!(pieces.iter().map(|piece| piece.tokens.len()).eq(expected));
        simulation.finish(&pieces);
    }
}

#[test]
fn only_a_sequence_that_does_not_fit_alone_is_given_up() {
    let mut simulation = Simulation::new(DENSE, 8, [5; 3]);
    for (prompt, reply) in [(21, 1), (10, 30), (12, 9)] {
        simulation.submit(vec![prompt as u32; prompt], 0, reply);
    }
    let mut ends = Vec::new();
    loop {
        match simulation.next() {
            Next::Step(pieces) => ends.extend(simulation.finish(&pieces).iter().map(|own| (own.prompt, true))),
            Next::Outgrown(own) => ends.push((own.tokens.len(), false)),
            Next::Idle => break,
        }
    }
    assert_eq!(ends, [(21, false), (21, false), (12, true)]);
    simulation.assert_no_leak();
}

#[test]
fn replies_that_would_begin_another_tile_rest_by_turns() {
    let mut simulation = Simulation::new(DENSE, 16, [400, 100, 30]);
    (0..4).for_each(|token| simulation.submit(vec![token], 0, 9));
    let mut sizes = Vec::new();
    while let Next::Step(pieces) = simulation.next() {
        simulation.compute(&pieces);
        simulation.finish(&pieces);
        sizes.push(pieces.len());
        let lens = Vec::from_iter(simulation.scheduler.running.iter().map(|own| own.tokens.len()));
        assert!(lens.iter().all(|len| lens.iter().all(|other| len.abs_diff(*other) <= 1)), "{lens:?}");
    }
    assert_eq!(sizes, [3; 12]);
}

#[test]
fn a_resting_reply_goes_on_when_all_its_fellows_are_set_aside() {
    let mut simulation = Simulation::new(DENSE, 16, [8, 100, 30]);
    simulation.scheduler.budget.sequences = 16;
    // These share their page, so setting one aside frees none.
    (0..4).for_each(|_| simulation.submit(vec![1; PAGE], 0, 2));
    let Next::Step(pieces) = simulation.next() else { panic!("it has room") };
    simulation.compute(&pieces);
    assert!(pieces.len() == 4 && simulation.finish(&pieces).is_empty());
    let (mut others, [_, pool]) = (Holding::default(), simulation.scheduler.pages());
    simulation.room[PAGES] = pool;
    assert!(simulation.scheduler.cache.reserve_pages(&mut others, (pool - 1) * PAGE, &mut |_| false));
    assert!(matches!(simulation.next(), Next::Outgrown(_)) && simulation.scheduler.preemptions == 4);
}
