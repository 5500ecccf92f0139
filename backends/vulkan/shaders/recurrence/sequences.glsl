// What the recurrences share: which tokens and which slots of state a sequence has.

#include "common/layout.glsl"
#include "common/chain.glsl"

layout(constant_id = 40) const uint STATES = 0;
layout(constant_id = 41) const uint STARTS = 0;
// Only `FROM` has the arguments of ids, which hold for `TO` too.
layout(constant_id = 42) const uint FROM = 0;
layout(constant_id = 43) const uint TO = 0;
layout(constant_id = 44) const bool STORES_STATES = false;
// How many tokens and how many sequences there are. The shader's own arguments follow.
layout(constant_id = 45) const uint ARGS = 0;

const bool HAS_RESULTS = SINK != 0;

struct Sequence {
    uint first;
    uint end;
    // Each may be `NO_ID`.
    uint from;
    uint to;
};

// One that is out of order fails the run, and has no tokens.
Sequence find_sequence(uint index) {
    uint tokens = arg(ARGS), last = arg(ARGS + 1) - 1;
    ivec2 first = load_wide(STARTS, index), end = load_wide(STARTS, min(index + 1, last));
    ivec2 from = load_wide(FROM, index), to = load_wide(TO, index);
    if (index == last) end = ivec2(tokens, 0);
    bool starts_well = first.y == 0 && uint(first.x) <= (index == 0 ? 0 : tokens);
    bool fits = starts_well && end.y == 0 && uint(first.x) <= uint(end.x) && uint(end.x) <= tokens;
    if (!fits) report(FROM, FAULT_START, starts_well ? end : first, tokens);
    return Sequence(fits ? first.x : 0, fits ? end.x : 0, check_id(FROM, from, true), check_id(FROM, to, true));
}

void give(uint unit, uint index, float result) {
    ahead = unit;
    sink(index, apply(0, STAGES, index, vec4(result), vec4(0)));
}
