// Reads and writes a tensor's values as f32, by their index in row-major order, whatever its strides and type.
// Threads work on quads: four neighbouring values, of which the first `count` exist.
#pragma once

#include "common.cuh"

struct alignas(16) Quad {
    f32 at[4];

    DEVICE f32 &operator[](u32 index) { return at[index]; }
    DEVICE const f32 &operator[](u32 index) const { return at[index]; }
};

#define EACH(index, count) _Pragma("unroll") for (u32 index = 0; index < (count); index++)

OUT_OF_LINE u64 divide_wide(u64 a, u64 b) { return a / b; }

// Dividing 64 bits takes five times as long, and is seldom needed.
DEVICE u64 divide(u64 a, u64 b) { return (a | b) >> 32 ? divide_wide(a, b) : u32(a) / u32(b); }

// Gives the quotient, and leaves the remainder. The reciprocal's estimate is at most one too low.
DEVICE u64 carry(u64 &index, const Divisor &divisor) {
    const u64 estimate = __umul64hi(index, divisor.reciprocal), rest = index - estimate * divisor.value;
    const bool is_low = rest >= divisor.value;
    index = is_low ? rest - divisor.value : rest;
    return estimate + is_low;
}

DEVICE u64 divide(u64 index, const Divisor &divisor) { return carry(index, divisor); }
DEVICE u64 modulo(u64 index, const Divisor &divisor) { return carry(index, divisor), index; }

// The address of a value, or in a quantized tensor of a block.
DEVICE u64 locate(const Layout &layout, u64 index) {
    u64 address = layout.address;
    const u32 last = layout.rank - 1;
#pragma unroll 1
    for (u32 axis = 0; axis < last; axis++) {
        const u64 above = carry(index, layout.lengths[axis]);
        address += index * layout.strides[axis];
        index = above;
    }
    return address + index * layout.strides[last];
}

DEVICE i64 integer_at(u64 address, u32 dtype) {
    return dtype == TYPE_I32 ? *global<i32>(address) : *global<i64>(address);
}

DEVICE i64 load_integer(const Layout &layout, u64 index) { return integer_at(locate(layout, index), layout.dtype); }

// Tells the host what went wrong, unless it has been told of something else.
DEVICE void report(u64 fault, i64 value, u64 limit, u32 kind = FAULT_ID) {
    if (!global<Fault>(fault)->kind) *global<Fault>(fault) = {value, limit, kind};
}

// An id from `lowest` on. One that is out of range is reported, and gives -1.
DEVICE i64 checked_id(const Ids &ids, i64 id, i64 lowest) {
    if (id < lowest || id >= i64(ids.count)) return report(ids.fault, id, ids.count), -1;
    return id;
}

DEVICE i64 load_id(const Ids &ids, u64 index, i64 lowest) {
    return checked_id(ids, load_integer(ids.layout, index), lowest);
}

// The address of a table's value or block, or 0 if its row's id is bad.
DEVICE u64 locate(const Table &table, u64 index) {
    const u64 address = locate(table.values, index);
    if (!table.row_length.value) return address;
    const i64 id = load_id(table.ids, divide(index, table.row_length), 0);
    return id < 0 ? 0 : address + id * table.row_stride;
}

DEVICE const Layout &layout_of(const Layout &layout) { return layout; }
DEVICE const Layout &layout_of(const Table &table) { return table.values; }

DEVICE f32 widen(u16 bits, u32 dtype) { return dtype == TYPE_F16 ? from_f16(bits) : __uint_as_float(u32(bits) << 16); }

DEVICE u16 narrow(f32 value, u32 dtype) {
    if (dtype == TYPE_F16) return to_f16(value);
    const u32 bits = __float_as_uint(value);
    return value != value ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

DEVICE f32 load_value(u64 address, u32 dtype) {
    return dtype == TYPE_F32 ? *global<f32>(address) : widen(*global<u16>(address), dtype);
}

DEVICE void store_value(u64 address, u32 dtype, f32 value) {
    if (dtype == TYPE_F32) {
        *global<f32>(address) = value;
    } else {
        *global<u16>(address) = narrow(value, dtype);
    }
}

// These two are loops, since their registers would be lost to every caller.
template <class Place> OUT_OF_LINE Quad gather_quad(const Place &place, u64 index, u32 count) {
    Quad quad{};
#pragma unroll 1
    for (u32 own = 0; own < count; own++) {
        const u64 address = locate(place, index + own);
        const f32 value = address ? load_value(address, layout_of(place).dtype) : 0.0f;
        EACH(i, 4) quad[i] = i == own ? value : quad[i];
    }
    return quad;
}

template <class Place> OUT_OF_LINE void scatter_quad(const Place &place, u64 index, u32 count, Quad quad) {
#pragma unroll 1
    for (u32 own = 0; own < count; own++, quad = {{quad[1], quad[2], quad[3]}}) {
        if (const u64 address = locate(place, index + own)) store_value(address, layout_of(place).dtype, quad[0]);
    }
}

// The values that do not exist are zeros.
template <class Place> DEVICE Quad load_quad(const Place &place, u64 index, u32 count) {
    const Layout &layout = layout_of(place);
    if (count == 0) return {};
    if (layout.quads == QUADS_FLAT) return global<Quad>(layout.address)[index / 4];
    if (layout.quads == QUADS_SCATTERED) return gather_quad(place, index, count);
    const u64 address = locate(place, index);
    if (!address) return {};
    if (layout.strides[0] == 0) {
        const f32 value = load_value(address, layout.dtype);
        return {{value, value, value, value}};
    }
    if (layout.dtype == TYPE_F32) return *global<Quad>(address);
    const uint2 bits = *global<uint2>(address);
    const u32 dtype = layout.dtype;
    return {{widen(bits.x, dtype), widen(bits.x >> 16, dtype), widen(bits.y, dtype), widen(bits.y >> 16, dtype)}};
}

// Where a quad can be stored at once. It is 0 if there is none to store, or if its values are scattered.
template <class Place> DEVICE u64 locate_quad(const Place &place, u64 index, u32 count) {
    const Layout &layout = layout_of(place);
    if (count == 0 || layout.quads == QUADS_SCATTERED || layout.dtype == TYPE_BF16) return 0;
    return layout.quads == QUADS_FLAT ? layout.address + 4 * index : locate(place, index);
}

// As `f32` or `f16`.
DEVICE void store_whole_quad(u64 address, u32 dtype, const Quad &quad) {
    if (dtype == TYPE_F32) {
        // Beside the other branch, nvcc would split a plain store into four.
        __stwb(global<float4>(address), float4{quad[0], quad[1], quad[2], quad[3]});
    } else {
        *global<uint2>(address) = {to_pair(quad[0], quad[1]), to_pair(quad[2], quad[3])};
    }
}

template <class Place> DEVICE void store_quad_at(u64 address, const Place &place, u64 index, u32 count, Quad quad) {
    if (address) return store_whole_quad(address, layout_of(place).dtype, quad);
    if (count) scatter_quad(place, index, count, quad);
}

template <class Place> DEVICE void store_quad(const Place &place, u64 index, u32 count, Quad quad) {
    store_quad_at(locate_quad(place, index, count), place, index, count, quad);
}

// How many of the four values from `start` on are before `end`.
DEVICE u32 quad_count(u64 start, u64 end) { return start < end ? u32(least<u64>(end - start, 4)) : 0; }

// A quad that another block of this launch wrote, so not from this multiprocessor's cache.
DEVICE Quad load_fresh(const Quad *quad) {
    const float4 values = __ldcg(reinterpret_cast<const float4 *>(quad));
    return {{values.x, values.y, values.z, values.w}};
}
