//! The prefix index: a tree of pages, in which each path from a root spells tokens that have been read.
//!
//! A page is found by its parent and its own tokens, never by a hash, so two prompts cannot be mistaken for each other.
//! The tree and its order of eviction follow SGLang's RadixAttention (Zheng et al., 2023).

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use tensorite_models::Variant;

/// What a page follows.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Parent {
    /// Each variant has a tree of its own, since it changes the keys.
    Root(Variant),
    Page(u32),
}

impl Parent {
    pub(super) fn after(variant: Variant, path: &[u32]) -> Self {
        path.last().map_or(Self::Root(variant), |&page| Self::Page(page))
    }
}

/// What windowed and recurrent layers need to go on from one point of a sequence.
#[derive(Clone, Default)]
pub(crate) struct Checkpoint {
    /// The pages of the window, and how many of the sequence's come before them.
    pub(crate) window: Vec<u32>,
    pub(crate) skipped: usize,
    pub(crate) state: Option<u32>,
}

struct Node {
    key: (Parent, Vec<u32>),
    depth: usize,
    /// The running sequences whose path it is on.
    users: usize,
    last_used: u64,
    /// For the point where its tokens end, with the time of its last use.
    checkpoint: Option<(u64, Checkpoint)>,
}

#[derive(Default)]
pub(super) struct Prefixes {
    nodes: HashMap<u32, Node>,
    pages: BTreeMap<(Parent, Vec<u32>), u32>,
    /// The pages without users. A parent is never older than its child, so the first is a leaf.
    idle: BTreeSet<(u64, Reverse<usize>, u32)>,
    checkpoints: BTreeSet<(u64, u32)>,
    clock: u64,
}

impl Prefixes {
    /// The whole pages that `tokens` begin with.
    pub(super) fn path(&self, variant: Variant, tokens: &[u32], page: usize) -> Vec<u32> {
        let mut path = Vec::new();
        for tokens in tokens.chunks_exact(page) {
            let Some(&next) = self.pages.get(&(Parent::after(variant, &path), tokens.to_vec())) else { break };
            path.push(next);
        }
        path
    }

    /// The pages after `parent` that are not full and begin like `tokens`, each with the number of tokens that agree
    /// and the number that it has.
    pub(super) fn tails(&self, parent: Parent, tokens: &[u32], page: usize) -> Vec<(u32, usize, usize)> {
        let Some(&first) = tokens.first() else { return Vec::new() };
        let alike =
            self.pages.range((parent, vec![first])..).take_while(|((own, held), _)| *own == parent && held[0] == first);
        let agreeing = |held: &[u32]| held.iter().zip(tokens).take_while(|(a, b)| a == b).count();
        let tails = alike.filter(|((_, held), _)| held.len() < page);
        tails.map(|((_, held), &tail)| (tail, agreeing(held), held.len())).collect()
    }

    /// Enters a page for one user. If another has these tokens already, that one gets the user, and is returned.
    pub(super) fn insert(&mut self, parent: Parent, tokens: &[u32], depth: usize, page: u32) -> u32 {
        let key = (parent, tokens.to_vec());
        let page = *self.pages.entry(key.clone()).or_insert(page);
        self.nodes.entry(page).or_insert(Node { key, depth, users: 0, last_used: 0, checkpoint: None });
        self.pin(page);
        page
    }

    pub(super) fn pin(&mut self, page: u32) {
        let node = self.nodes.get_mut(&page).expect("it is in the index");
        self.idle.remove(&(node.last_used, Reverse(node.depth), page));
        node.users += 1;
    }

    /// Takes one user from each page of a path.
    pub(super) fn unpin(&mut self, path: &[u32]) {
        self.clock += 1;
        for &page in path {
            let node = self.nodes.get_mut(&page).expect("it is in the index");
            (node.users, node.last_used) = (node.users - 1, self.clock);
            if node.users == 0 {
                self.idle.insert((node.last_used, Reverse(node.depth), page));
            }
        }
    }

    pub(super) fn is_idle(&self, page: u32) -> bool {
        self.nodes[&page].users == 0
    }

    pub(super) fn idle(&self) -> usize {
        self.idle.len()
    }

    pub(super) fn oldest_page(&self) -> Option<u32> {
        self.idle.first().map(|&(.., page)| page)
    }

    /// Forgets an idle leaf, and gives its checkpoint.
    pub(super) fn remove(&mut self, page: u32) -> Option<Checkpoint> {
        let checkpoint = self.replace_checkpoint(page, None);
        let node = self.nodes.remove(&page).expect("it is in the index");
        self.idle.remove(&(node.last_used, Reverse(node.depth), page));
        self.pages.remove(&node.key);
        checkpoint
    }

    pub(super) fn has_checkpoint(&self, page: u32) -> bool {
        self.nodes[&page].checkpoint.is_some()
    }

    /// Gives the page's earlier checkpoint. The new one counts as just used.
    pub(super) fn replace_checkpoint(&mut self, page: u32, new: Option<Checkpoint>) -> Option<Checkpoint> {
        self.clock += 1;
        self.checkpoints.extend(new.is_some().then_some((self.clock, page)));
        let node = self.nodes.get_mut(&page).expect("it is in the index");
        let (last_used, old) = std::mem::replace(&mut node.checkpoint, new.map(|new| (self.clock, new)))?;
        self.checkpoints.remove(&(last_used, page));
        Some(old)
    }

    /// The page of the checkpoint that has been unused for longest.
    pub(super) fn oldest_checkpoint(&self) -> Option<u32> {
        self.checkpoints.first().map(|&(_, page)| page)
    }
}
