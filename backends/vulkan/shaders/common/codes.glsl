// The numbers that the host and the shaders agree on. The build turns each constant here into one of `src/codes.rs`.

// Workgroups are numbered in rows of this many, which every device's grid allows.
const uint GRID_WIDTH = 32768;

// The fields of a layout, and of a stage, which adds to its operand's layout. Each is named by its lowest bit.
const uint FIELD_RANK = 10;
const uint FIELD_TYPE = 14;
const uint FIELD_ACCESS = 20;
const uint FIELD_STAGE = 22;
const uint FIELD_FLAGS = 28;

// What an index stands for: one value, four that are aligned neighbours, or one that is repeated four times.
const uint ACCESS_SINGLE = 0;
const uint ACCESS_QUAD = 1;
const uint ACCESS_SPLAT = 2;

const uint MOST_STAGES = 8;
// The compiler writes this file, from `stage_codes` in `tensorite-plan`.
#include "stage_codes.glsl"

// Of a binary stage: the chain's values are the second operand.
const uint FLAG_SWAPPED = 1;
// Of a rope: it pairs the halves of a head, it has factors, and each pair has a position of its own.
const uint FLAG_HALVES = 1;
const uint FLAG_FACTORS = 2;
const uint FLAG_SECTIONED = 4;
// Of a sweep's link that is no stage: it stores the values. Otherwise it loads them.
const uint FLAG_STORES = 1;

// Weights are packed in panels of this many rows, and read in chunks of this many columns.
const uint PANEL = 16;
const uint CHUNK = 64;

// How weights lie: in panels, as floats in aligned rows, or anyhow.
const uint WEIGHTS_PACKED = 0;
const uint WEIGHTS_ALIGNED = 1;
const uint WEIGHTS_LOOSE = 2;

// The forms that a product's input is given. See `products/activations.glsl`.
const uint FORM_F32 = 0;
const uint FORM_F16 = 1;
const uint FORM_F16_CROSSED = 2;
const uint FORM_I8 = 3;
const uint FORM_I16 = 4;

// How the input's rows are gathered into tiles. See `products/tiles.glsl`.
const uint TILES_OF_BATCHES = 0;
const uint TILES_OF_ONE_ROW = 1;
const uint TILES_ROUTED = 2;
// `products/route.comp` counts in shared memory.
const uint MOST_ROUTED_EXPERTS = 1023;

const uint MASK_NONE = 0;
const uint MASK_ADDITIVE = 1;
const uint MASK_CAUSAL = 2;
const uint MASK_RANGES = 3;

// Why a shader fails the run: an id is out of range, or a sequence's first token is out of order.
const uint FAULT_ID = 1;
const uint FAULT_START = 2;
