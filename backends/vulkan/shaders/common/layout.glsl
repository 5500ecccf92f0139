// Views of tensors, whose values are numbered in row-major order.
//
// A layout is one specialization constant: the view's type, its rank after merging axes, and where its arguments are.
// Those are its address and, from the innermost axis out, a stride and (but for the last) a length and its reciprocal.
// So a pipeline serves any lengths, and a dense view costs one multiplication. A layout of 0 stands for no view.

#include "common/base.glsl"
#include "common/numbers.glsl"

uint args_of(uint view) { return view & ((1u << FIELD_RANK) - 1); }
uint rank_of(uint view) { return view >> FIELD_RANK & 15; }
uint type_of(uint view) { return view >> FIELD_TYPE & 63; }
uint access_of(uint view) { return view >> FIELD_ACCESS & 3; }
uint unit_of(uint view) { return access_of(view) == ACCESS_SINGLE ? 1 : 4; }

Address locate(uint view, uint index) {
    uint axes = args_of(view) + 2, last = rank_of(view) - 1;
    Address address = address_arg(args_of(view));
    [[unroll]] for (uint axis = 0; axis < last; axis++) {
        uint within;
        index = divide(index, axes + 3 * axis + 1, within);
        address = advance(address, within, arg(axes + 3 * axis));
    }
    return advance(address, index, arg(axes + 3 * last));
}

// A unit of floats. A single value fills all four places.
vec4 load_at(uint view, Address address) {
    bool is_quad = access_of(view) == ACCESS_QUAD;
    if (type_of(view) == F32) {
        if (is_quad) return uintBitsToFloat(Quads(address).at[0]);
        return vec4(Floats(address).at[0]);
    }
    if (is_quad) return widen(type_of(view), Pairs(address).at[0]);
    return widen(type_of(view), uvec2(Shorts(address).at[0])).xxxx;
}

void store_at(uint view, Address address, vec4 values) {
    bool is_quad = access_of(view) == ACCESS_QUAD;
    if (type_of(view) == F32) {
        if (is_quad) Quads(address).at[0] = floatBitsToUint(values);
        else Floats(address).at[0] = values.x;
    } else {
        uvec2 bits = narrow(type_of(view), values);
        if (is_quad) Pairs(address).at[0] = bits;
        else Shorts(address).at[0] = uint16_t(bits.x);
    }
}

vec4 load(uint view, uint index) { return load_at(view, locate(view, index)); }
void store(uint view, uint index, vec4 values) { store_at(view, locate(view, index), values); }

// The low and the high word of an integer.
ivec2 load_wide(uint view, uint index) {
    Address address = locate(view, index);
    if (type_of(view) == I64) return ivec2(Pairs(address).at[0]);
    int low = int(Words(address).at[0]);
    return ivec2(low, low >> 31);
}

int saturate(ivec2 wide) { return wide.y == wide.x >> 31 ? wide.x : 0x7fffffff ^ wide.y >> 31; }

const uint NO_ID = 0xffffffff;

// Fails the run. Before the layout of `ids` come the address for that report and the number of things that they name.
void report(uint ids, uint fault, ivec2 value, uint count) {
    Quads(address_arg(args_of(ids) - 3)).at[0] = uvec4(value, count, fault);
}

// The id if it names one of the things that `ids` do, or else `NO_ID`. One that is out of range fails the run.
uint check_id(uint ids, ivec2 id, bool may_be_none) {
    uint count = arg(args_of(ids) - 1);
    if (id.y == 0 && uint(id.x) < count) return uint(id.x);
    if (!may_be_none || id != ivec2(-1)) report(ids, FAULT_ID, id, count);
    return NO_ID;
}

uint load_id(uint ids, uint index, bool may_be_none) { return check_id(ids, load_wide(ids, index), may_be_none); }

// The id that chooses the row of an index, if there are ids. The table's layout then has a stride of 0 on their axis.
// Before it come the true stride, and the indices in a row with their reciprocal.
ivec2 choice_of(uint table, uint ids, uint index) {
    uint within;
    return ids == 0 ? ivec2(0) : load_wide(ids, divide(index, args_of(table) - 2, within));
}

// Where an index lies, given its choice; false for a bad one.
bool locate_choice(uint table, uint ids, uint index, ivec2 choice, out Address address) {
    address = locate(table, index);
    if (ids == 0) return true;
    uint id = check_id(ids, choice, false);
    address = advance(address, id, arg(args_of(table) - 3));
    return id != NO_ID;
}

bool locate_chosen(uint table, uint ids, uint index, out Address address) {
    return locate_choice(table, ids, index, choice_of(table, ids, index), address);
}
