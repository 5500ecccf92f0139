// Reductions over a workgroup, in a fixed order. All of its threads must call them, and all get the result.

shared uint of_subgroups[SUBGROUPS];

void share_among_subgroups(uint bits) {
    barrier();
    if (subgroupElect()) of_subgroups[gl_SubgroupID] = bits;
    barrier();
}

float workgroup_sum(float own) {
    share_among_subgroups(floatBitsToUint(subgroupAdd(own)));
    float sum = 0;
    for (uint i = gl_SubgroupInvocationID; i < SUBGROUPS; i += SUBGROUP) sum += uintBitsToFloat(of_subgroups[i]);
    return subgroupAdd(sum);
}

uint workgroup_count(uint own) {
    share_among_subgroups(subgroupAdd(own));
    uint count = 0;
    for (uint i = gl_SubgroupInvocationID; i < SUBGROUPS; i += SUBGROUP) count += of_subgroups[i];
    return subgroupAdd(count);
}

uint workgroup_max(uint own) {
    share_among_subgroups(subgroupMax(own));
    uint most = 0;
    for (uint i = gl_SubgroupInvocationID; i < SUBGROUPS; i += SUBGROUP) most = max(most, of_subgroups[i]);
    return subgroupMax(most);
}

// Floats as unsigned numbers in the same order, which is that of Rust's `total_cmp`.
uint to_ordered(float value) {
    int bits = floatBitsToInt(value);
    return uint(bits ^ (bits >> 31 | 1 << 31));
}

float workgroup_max(float own) {
    int most = int(workgroup_max(to_ordered(own)));
    return intBitsToFloat(most ^ (~most >> 31 | 1 << 31));
}
