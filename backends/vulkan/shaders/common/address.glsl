// Addresses. Each shader is compiled twice: with 64-bit integers, and with pairs of words for devices that lack them.

#ifdef INT64

#extension GL_EXT_shader_explicit_arithmetic_types_int64 : require
#define Address uint64_t

Address address_of(uint low, uint high) { return uint64_t(high) << 32 | low; }
Address advance(Address start, uint count, uint stride) { return start + uint64_t(count) * uint64_t(stride); }
uint low_word(Address address) { return uint(address); }
// With a mask of 64 bits, lavapipe's compiler overruns its stack for subgroups of 16.
Address word_around(Address address) { return address + uint64_t(int64_t(-int(uint(address) & 3))); }

#else

#extension GL_EXT_buffer_reference_uvec2 : require
#define Address uvec2

Address address_of(uint low, uint high) { return uvec2(low, high); }
uint low_word(Address address) { return address.x; }
Address word_around(Address address) { return uvec2(address.x & ~3u, address.y); }

Address advance(Address start, uint count, uint stride) {
    uint high, low, carry;
    umulExtended(count, stride, high, low);
    low = uaddCarry(start.x, low, carry);
    return uvec2(low, start.y + high + carry);
}

#endif
