// Masks the logits, and finds the best of each block. NaN counts as infinity, and neither is masked.

#include "sample/rows.glsl"

// So many neighbouring threads take a block.
layout(constant_id = 101) const uint TEAM = 4;

void main() {
    if (GROUP >= GROUPS) return;
    uint teams = THREADS / TEAM, parts = (BLOCKS + teams - 1) / teams;
    uint row = GROUP / parts, block = GROUP % parts * teams + THREAD / TEAM;
    bool is_masked = (rule(row, FLAGS) & IS_MASKED) != 0, is_drawn = is_positive(rule(row, TEMPERATURE));
    uvec2 best = uvec2(0);
    [[unroll]] for (uint place = 0; place < BLOCK; place += TEAM) {
        uint token = block * BLOCK + place + THREAD % TEAM, last = min(token, WIDTH - 1);
        uint bits = FixedWords(row_of(LOGITS, row)).at[last];
        bool is_allowed = !is_masked || (FixedWords(row_of(MASKS, row)).at[last / 32] >> last % 32 & 1) != 0;
        if ((bits & ~SIGN) > INFINITY_BITS) bits = INFINITY_BITS;
        if (token >= WIDTH || !is_allowed && bits != INFINITY_BITS) bits = INFINITY_BITS | SIGN;
        if (is_drawn && block < BLOCKS) Words(row_of(MASKED_LOGITS, row)).at[token] = bits;
        best = higher(best, rank_of(bits, token));
    }
    [[unroll]] for (uint step = 1; step < TEAM; step *= 2) best = higher(best, subgroupShuffleXor(best, step));
    if (THREAD % TEAM == 0 && block < BLOCKS) Pairs(row_of(MAXIMA, row)).at[block] = best;
}
