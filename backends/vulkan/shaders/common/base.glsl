// What every shader starts with: its place in the grid, its arguments, and memory.
//
// There are no descriptors. Memory is reached by address, so no limit on buffer ranges applies. The host sets
// specialization constants by their names. Their ids need only differ: each include has a range of ten, and shaders
// count from 100. A constant must not be made an alias of another, which would take its name.

#extension GL_EXT_buffer_reference : require
#extension GL_EXT_control_flow_attributes : require
#extension GL_EXT_shader_16bit_storage : require
#extension GL_KHR_shader_subgroup_arithmetic : require
#extension GL_KHR_shader_subgroup_shuffle : require

#include "common/address.glsl"
#include "common/codes.glsl"

layout(local_size_x_id = 0) in;
layout(constant_id = 0) const uint THREADS = 128;
layout(constant_id = 1) const uint SUBGROUP = 4;
layout(constant_id = 2) const uint PUSHED = 30;

const uint SUBGROUPS = THREADS / SUBGROUP;

// Subgroups are full, and numbering threads by them makes neighbours share one.
#define THREAD (gl_SubgroupID * SUBGROUP + gl_SubgroupInvocationID)
#define GROUP (gl_WorkGroupID.y * GRID_WIDTH + gl_WorkGroupID.x)
#define INFINITY uintBitsToFloat(0x7f800000)

layout(buffer_reference, std430, buffer_reference_align = 2) buffer Shorts { uint16_t at[]; };
layout(buffer_reference, std430, buffer_reference_align = 4) buffer Words { uint at[]; };
layout(buffer_reference, std430, buffer_reference_align = 4) buffer Floats { float at[]; };
layout(buffer_reference, std430, buffer_reference_align = 8) buffer Pairs { uvec2 at[]; };
layout(buffer_reference, std430, buffer_reference_align = 16) buffer Quads { uvec4 at[]; };
// For memory that the dispatch does not change, which some devices read through faster caches.
layout(buffer_reference, std430, buffer_reference_align = 2) readonly buffer FixedShorts { uint16_t at[]; };
layout(buffer_reference, std430, buffer_reference_align = 4) readonly buffer FixedWords { uint at[]; };
layout(buffer_reference, std430, buffer_reference_align = 8) readonly buffer FixedPairs { uvec2 at[]; };
layout(buffer_reference, std430, buffer_reference_align = 16) readonly buffer FixedQuads { uvec4 at[]; };

// Not every device can address a byte. Allocations are whole words.
uint load_byte(Address address) { return FixedWords(word_around(address)).at[0] >> low_word(address) % 4 * 8 & 255; }

// The arguments are a list of words. Specialization constants say where each part starts, so reading one costs nothing.
layout(push_constant, std430) uniform Arguments {
    uvec2 rest;
    uint first[PUSHED];
} arguments;

uint arg(uint index) {
    if (index < PUSHED) return arguments.first[index];
    return FixedWords(address_of(arguments.rest.x, arguments.rest.y)).at[index - PUSHED];
}

float float_arg(uint index) { return uintBitsToFloat(arg(index)); }
Address address_arg(uint index) { return address_of(arg(index), arg(index + 1)); }

// The grid is a rectangle, so it may have more workgroups than this.
#define GROUPS arg(0)

// Divides by a divisor that is followed by its reciprocal, `⌊(2³² - 1) / divisor⌋`. The estimate is at most 1 too low.
uint divide(uint number, uint divisor_at, out uint remainder) {
    uint divisor = arg(divisor_at), quotient, low;
    umulExtended(number, arg(divisor_at + 1), quotient, low);
    remainder = number - quotient * divisor;
    bool is_low = remainder >= divisor;
    remainder -= is_low ? divisor : 0;
    return quotient + uint(is_low);
}

float sum_of(vec4 v) { return (v.x + v.y) + (v.z + v.w); }
float max_of(vec4 v) { return max(max(v.x, v.y), max(v.z, v.w)); }
