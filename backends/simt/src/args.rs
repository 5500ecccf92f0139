//! What the host tells the kernels. `build.rs` turns this file into the header `args.cuh`, so the two sides
//! cannot disagree. Addresses are the device's. Sizes count values unless they say bytes.

use bytemuck::{Pod, Zeroable};

macro_rules! shared {
    (
        constants { $($(#[doc = $cdoc:literal])* const $constant:ident = $value:literal;)* }
        $($(#[doc = $sdoc:literal])* struct $name:ident {
            $($(#[doc = $fdoc:literal])* $field:ident: $ty:ident $([$len:literal])?,)+
        })*
    ) => {
        $($(#[doc = $cdoc])* pub(crate) const $constant: u32 = $value;)*
        $(
            $(#[doc = $sdoc])*
            #[derive(Clone, Copy, PartialEq, Pod, Zeroable)]
            #[repr(C)]
            pub(crate) struct $name {
                $($(#[doc = $fdoc])* pub $field: shared!(@type $ty $($len)?),)+
            }
        )*

        pub(crate) const HEADER: &str = concat!(
            "#pragma once\n",
            $("constexpr u32 ", stringify!($constant), " = ", $value, ";\n",)*
            $(
                "struct ", stringify!($name), " {\n",
                $("    ", stringify!($ty $field), $("[", $len, "]",)? ";\n",)+
                "};\n",
            )*
        );
    };
    (@type $ty:ident) => { $ty };
    (@type $ty:ident $len:literal) => { [$ty; $len] };
}

shared! {
    constants {
        /// The rows of weights that one warp multiplies at a time.
        const PANEL = 16;
        /// The columns that it unpacks at a time.
        const CHUNK = 64;
        /// The chunks that it multiplies in one round.
        const SLAB = 4;
        /// The warps of a block: in products with many tokens, and with few.
        const GEMM_WARPS = 8;
        const STREAM_WARPS = 16;
        /// The most blocks that share the columns of such a product's tile.
        const MOST_SPLITS = 8;
        /// The rows in a batch of experts that have few.
        const NARROW_BATCH = 8;
        const PREPARE_THREADS = 512;
        /// The shared memory before a block's rings: a barrier for each of eight stages of each.
        const RING_HEAD_BYTES = 1024;
        /// The warps of a recurrence's block that hold its state. As many fetch for them, and as many store.
        const STATE_WARPS = 4;
        /// What a block of flash attention keeps before its queries.
        const DESK_BYTES = 848;
        /// The periods of a pass that a thread takes at once, and the most threads of its block.
        const PERIODS = 4;
        const PERIODIC_THREADS = 768;
        /// The longest row from which a warp picks a few values, and the longest that is sorted by counting.
        const PICKED_ROW = 512;
        const SHORT_ROW = 1024;

        /// The tasks of a sequence, and their kinds. In a set of tasks, the next bit stands for the launch before.
        const MOST_TASKS = 31;
        const TASK_PRODUCT = 0;
        const TASK_DOT = 1;
        const TASK_MAP = 2;
        const TASK_MAP_ROWS = 3;
        const TASK_REDUCE = 4;
        const TASK_TOP_K = 5;
        const TASK_SLABS = 6;
        const TASK_HELD_ROWS = 7;
        const TASK_CONVOLVE = 8;
        const TASK_REMEMBER = 9;
        /// Of 256 columns of a few tokens, once they are ready for a streamed product.
        const SLAB_BYTES = 4224;

        /// How a layout's quads lie: anyhow, each as four aligned neighbours, or all as one array of `f32`.
        const QUADS_SCATTERED = 0;
        const QUADS_WHOLE = 1;
        const QUADS_FLAT = 2;

        /// An id that is not below its limit, and the bits of a weight that is too large for `f16`.
        const FAULT_ID = 1;
        const FAULT_WEIGHT = 2;

        const MASK_NONE = 0;
        const MASK_ADDITIVE = 1;
        const MASK_CAUSAL = 2;
        const MASK_RANGES = 3;
    }

    /// Every kernel's one parameter. The rest lies in the device's memory, so a recorded graph outlives its bindings.
    struct Launch {
        args: u64,
        /// Where to write the time at which the launches before this one had ended, or 0.
        clock: u64,
        /// A launch may do up to four jobs, with their arguments one after another. These are their first blocks.
        starts: u32[4],
        /// For a sequence: the bytes of its tasks and their arguments, which follow its `Progress`; and its tickets.
        bytes: u32,
        tickets: u32,
    }

    /// The first thing that went wrong in a run. It lies in the host's memory.
    struct Fault {
        value: i64,
        limit: u64,
        /// With 0 there is none.
        kind: u64,
    }

    /// A number that many indices are divided by.
    struct Divisor {
        value: u64,
        /// The greatest `u64` over it.
        reciprocal: u64,
    }

    /// Where each of a tensor's values lies, by its index in row-major order. Axes are merged, innermost first.
    struct Layout {
        address: u64,
        dtype: u32,
        rank: u32,
        /// The values in a block.
        block: u32,
        quads: u32,
        lengths: Divisor[8],
        /// In bytes.
        strides: u64[8],
    }

    /// Indices that must be below `count`.
    struct Ids {
        layout: Layout,
        count: u64,
        fault: u64,
    }

    /// A tensor, or with a `row_length` those rows of it that the ids name.
    struct Table {
        values: Layout,
        ids: Ids,
        row_length: Divisor,
        row_stride: u64,
    }

    /// One link of a chain.
    struct Stage {
        kind: u32,
        /// A binary stage: whether the operands swap. Rope: whether a pair's values are in different halves.
        variant: u32,
        /// Its parameters, in the op's order.
        a: f32,
        b: f32,
        /// The length of a row.
        width: u64,
        /// A binary stage's second operand, which with a rank of 0 is the gate.
        operand: Layout,
        /// Rope: the values that turn, those of a head and of a token, and the tokens.
        dims: u64,
        head_length: Divisor,
        token_length: Divisor,
        tokens: Divisor,
        /// Rope: for each token, a cosine for each value that turns and then a sine for each, in whole quads.
        table: u64,
    }

    struct RopeTableArgs {
        positions: Layout,
        /// Each pair's turns for one position, as `f64`, and their divisors unless the rank is 0.
        frequencies: u64,
        factors: Layout,
        table: u64,
        tokens: u64,
        dims: u32,
        has_halves: u32,
        magnitude: f32,
        /// The floats of a token's cosines.
        pitch: u32,
        /// Whether each pair has a position of its own.
        is_sectioned: u64,
    }

    struct Chain {
        sink: Table,
        /// The first stages belong to the gate.
        gate_stages: u32,
        count: u32,
        /// The stages whose operands are fetched ahead, as a set; then in order, with a rope twice; and how many those are.
        ahead_set: u32,
        ahead: u32[3],
        ahead_count: u32,
        unused: u32,
        stages: Stage[8],
    }

    struct MapArgs {
        source: Table,
        length: u64,
        /// The first stage that needs more than a warp holds, and the threads that hold one of its rows if any can.
        wide_stage: u32,
        holders: u32,
        /// The rows that a block then holds at a time.
        block_rows: u32,
        unused: u32,
        chain: Chain,
    }

    /// A pass whose addresses all move on by the same steps in each period of so many values: mostly a token's.
    struct PeriodicArgs {
        pass: MapArgs,
        period: u64,
        /// In bytes: of the source, the sink, the ids of both, and each stage's operand.
        source_step: u64,
        sink_step: u64,
        ids_steps: u64[2],
        steps: u64[8],
        /// The length of a row, and the blocks that share a period.
        width: u32,
        across: u32,
    }

    struct SweepArgs {
        count: u64,
        passes: MapArgs[8],
    }

    struct CopyArgs {
        source: Table,
        sink: Table,
        length: u64,
        /// Of one block.
        bytes: u64,
        /// If the source is packed: the length and the bytes of its rows. Otherwise 0.
        depth: u64,
        row_bytes: u64,
    }

    /// The source is `[outer, length, inner]`.
    struct ReduceArgs {
        source: Layout,
        outputs: u64,
        length: u64,
        inner: Divisor,
        is_max: u32,
        /// Whether a block makes one output. Otherwise a thread does, or a quad if the source is flat,
        /// which the host says only of a short axis.
        by_block: u32,
        chain: Chain,
    }

    struct TopKArgs {
        source: Layout,
        sink: Layout,
        rows: u64,
        width: u32,
        k: u32,
        /// For long rows, room for `padded` keys for each block.
        scratch: u64,
        padded: u64,
    }

    struct SampleArgs {
        /// Of the logits, the draws, the masks and the tokens, with the bytes from one row to the next.
        addresses: u64[4],
        strides: u64[4],
        /// Scratch: the masked logits in whole blocks, and the rank of each block's best.
        logits: u64,
        maxima: u64,
        width: u32,
        all_blocks: u32,
    }

    /// Matrices in the standard layout, and packed.
    struct PackArgs {
        matrices: Layout,
        packed: u64,
        count: u64,
        rows: u64,
        depth: u64,
        row_stride: u64,
        block_stride: u64,
        fault: u64,
    }

    /// A product's input: rows of `x`, perhaps normalised, perhaps times `factor`.
    struct Input {
        x: Layout,
        /// With a rank of 0 there is none.
        factor: Layout,
        is_normalised: u32,
        eps: f32,
    }

    /// What all product kernels need. The input's rows come in groups, each of which meets one matrix.
    struct Product {
        /// Where each matrix starts: the product's own, and its gate's.
        matrices: Layout[2],
        /// With a rank of 0, a group's matrix is the one of its own index.
        experts: Ids,
        /// Whether the weights were there before the run, and can be fetched while earlier launches still work.
        is_constant: u64,
        has_gate: u32,
        rows: u32,
        depth: u32,
        /// The input's rows in a group.
        tokens: u32,
        chain: Chain,
    }

    /// How a warp's weights travel through shared memory.
    struct RingShape {
        /// The chunks in a panel, and in one stage of the ring.
        chunks: u32,
        span: u32,
        chunk_bytes: u32,
        stages: u32,
    }

    /// One job of a sequence. Its parts are numbered with those of all others, by their tickets.
    struct Task {
        kind: u32,
        /// Where its arguments and its scratch are in shared memory.
        offset: u32,
        scratch: u32,
        parts: u32,
        /// The ticket after its last.
        end: u32,
        /// The sets of tasks that must be finished before it can start, and before it can read its weights.
        needs: u32,
        weights_need: u32,
        unused: u32,
        /// As a launch's.
        clock: u64,
    }

    /// What a part of a streamed product seldom needs. It waits in shared memory, since the sums leave no registers.
    struct Notes {
        /// For each token, each warp's sum of squares; and for each warp, where its two matrices start.
        squares: f32[128],
        matrices: u64[32],
        /// Where a lone token's input is, and its factor or 0.
        x: u64,
        factor: u64,
        /// The index of the first token's first result.
        result: u64,
        first_panel: u32,
        rows: u32,
        has_matrix: u32,
        /// In floats, from one sharer's sums to the next.
        sharer_floats: u32,
        /// Places in shared memory.
        args: u32,
        rings: u32,
        partials: u32,
        sinks: u32,
    }

    /// What a sequence's arguments start with. Tasks past the last have no parts. Each block has a copy, with its own ticket.
    struct Board {
        tasks: Task[32],
        notes: Notes,
        ticket: u32,
        is_odd_run: u32,
        /// One more than the last ticket whose wait has ended.
        cleared: u32,
        /// The tickets that one run takes: each block ends by taking one too many.
        per_run: u32,
        progress: u64,
        /// That of the ticket.
        task: u32,
        unused: u32,
    }

    /// How many tickets were taken, and how many parts of each task are finished. Nobody could know when to clear
    /// these, so each goes round once in two runs.
    struct Progress {
        tickets: u32[32],
        finished: u32[32],
    }

    struct SlabsArgs {
        input: Input,
        /// As `[group][slab]`.
        slabs: u64,
        /// Of all groups, and of each.
        rows: u32,
        tokens: u32,
        depth: u32,
        /// The warps for each row.
        sharers: u32,
    }

    struct StreamArgs {
        input: Input,
        /// The input, if there are several tokens.
        slabs: u64,
        ring: RingShape,
        /// How many of a block's warps form a team, as a power of two.
        sharing: u32,
        /// The parts of each group. Each has so many panels, and the first few have `unit` more.
        parts: u32,
        panels: u32,
        longer_parts: u32,
        unit: u32,
        /// How many of the epilogue's stages have their operands fetched before the sums are made.
        ready_stages: u32,
        product: Product,
    }

    /// Rows of the input that meet one matrix, and lie together once they are prepared.
    struct Batch {
        matrix: i32,
        slot: u32,
        count: u32,
    }

    /// A product's input as `f16`: each row has a slot.
    struct Prepared {
        values: u64,
        /// For each slot, the power of two by which its products are multiplied.
        scales: u64,
        /// With experts: each row's slot, each slot's row, and the batches. One more batch counts those in use.
        row_slots: u64,
        slot_rows: u64,
        batches: u64,
        slots: u32,
        /// With experts, the most that there can be.
        batch_count: u32,
        /// The most rows in a batch.
        batch_rows: u32,
        /// Without experts: the rows in a group, and the slots that it takes.
        tokens: u32,
        group_slots: u32,
        depth: u32,
    }

    struct RouteArgs {
        experts: Ids,
        prepared: Prepared,
        rows: u64,
    }

    struct PrepareArgs {
        input: Input,
        prepared: Prepared,
        /// Whether the rows of the input and of its factor are aligned arrays of `f32`.
        are_plain: u64,
    }

    struct GemmArgs {
        product: Product,
        prepared: Prepared,
        ring: RingShape,
        input_stages: u32,
        /// How many blocks share one tile's columns. They leave their sums in `partials`.
        splits: u32,
        partials: u64,
        /// Whether each address in the epilogue is the sum of a token's part and a column's.
        is_separable: u64,
    }

    struct DotArgs {
        input: Input,
        /// In bytes: from one row of weights to the next, and from one column to the next in each operand.
        row_stride: u64,
        weight_stride: u64,
        input_stride: u64,
        /// Whether the rows of both are aligned arrays of `f32`. Only then can there be a norm or a factor.
        are_plain: u64,
        product: Product,
    }

    /// The keys that a query sees: two runs, since a window may wrap around its cache. One run is given twice.
    struct Span {
        first: u32,
        first_end: u32,
        second: u32,
        reach: u32,
        /// Whether only the additive mask can tell more than that the keys lie in the one run.
        is_biased: u32,
    }

    struct SpansArgs {
        mask: Layout,
        spans: u64,
        key_count: u64,
        stride: u64,
    }

    /// What a block of flash attention keeps of each of its queries.
    struct Query {
        /// Where it is, its result, and its row of an additive mask.
        values: u64,
        output: u64,
        biases: u64,
        span: Span,
        /// Of its scores.
        scale: f32,
        /// As an exponent of 2.
        sink: f32,
        unused: u32,
    }

    /// Keys or values.
    struct Cache {
        /// Ordered `[.., head, slot, value]`.
        layout: Layout,
        /// In bytes, from one slot to the next.
        stride: u64,
        width: u32,
        /// Where a block of flash attention has them in shared memory.
        place: u32,
        /// Whether its rows are whole strips of `f16`, and each tile of them lies in one page.
        is_plain: u32,
        /// Then the length of a page is this power of two.
        page_shift: u32,
    }

    /// How flash attention is shared out, and how a block divides its shared memory.
    struct Tiling {
        partials: u64,
        /// With 0, a launch of its own merges the splits, and so many lanes share each result.
        counters: u64,
        mergers: u32,
        /// A block's rows, and the floats of one among the partial results.
        rows: u32,
        pitch: u32,
        /// The blocks of each split, and the most splits. Each takes at least so many tiles of keys.
        blocks: u32,
        splits: u32,
        least_share: u32,
        /// Up to so many are not split.
        most_whole: u32,
        unused: u32,
        stages: u32,
        stage_bytes: u32,
        queries_place: u32,
        /// Where the weights of the first stage are exchanged, and how much further those of the next.
        weights_place: u32,
        weights_step: u32,
        /// Whether all queries of a key head see the same keys, as those of one token mostly do.
        are_alike: u32,
    }

    /// The queries that share a key head are its rows: each token's, for each head of the group.
    struct AttentionArgs {
        queries: Layout,
        /// Keys, and then values.
        caches: Cache[2],
        mask: Layout,
        /// With an additive mask, each query's `Span`.
        spans: Layout,
        /// With a rank of 0 there are none.
        sinks: Layout,
        pages: Ids,
        output: Layout,
        /// In bytes, along the last axis.
        mask_stride: u64,
        page_stride: u64,
        tiling: Tiling,
        mask_kind: u32,
        scale: f32,
        soft_cap: f32,
        tokens: u32,
        /// Of the cache: in one batch, and in all.
        kv_heads: u32,
        heads: u32,
        group: u32,
        /// The keys that masks count, and those that the cache holds.
        key_count: u32,
        slots: u32,
        page_len: u32,
    }

    /// An operand of a recurrence, as a matrix for each head. Strides are in bytes.
    struct Matrices {
        /// Where each starts.
        heads: Layout,
        row_stride: u64,
        column_stride: u64,
        /// Whether its rows are aligned quads of `f32`.
        is_plain: u64,
    }

    /// What all recurrences have in common.
    struct Sequences {
        starts: Layout,
        from: Ids,
        to: Ids,
        states: Matrices,
        slot_stride: u64,
        count: u32,
        tokens: u32,
        has_results: u32,
        stores_states: u32,
        chain: Chain,
    }

    /// A state is `[heads][rows][columns]`. In the other operands, a row is a token.
    struct RecurrenceArgs {
        queries: Matrices,
        keys: Matrices,
        log_decays: Matrices,
        values: Matrices,
        rates: Matrices,
        heads: u32,
        rows: u32,
        columns: u32,
        is_delta: u32,
        scale: f32,
        /// The rows that a block takes, and the tokens that it keeps in shared memory at a time.
        block_rows: u32,
        chunk: u32,
        unused: u32,
        /// Where results wait for their epilogue, if they must. Each head's are filled up to whole quads.
        results: u64,
        sequences: Sequences,
    }

    struct ConvolutionArgs {
        x: Matrices,
        weights: Matrices,
        channels: u32,
        width: u32,
        /// A sequence is cut into runs of tokens, and so many warps take turns with them.
        run: u32,
        sharers: u32,
        sequences: Sequences,
    }

    struct ProbeArgs {
        address: u64,
        count: u64,
    }
}
