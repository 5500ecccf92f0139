/* Tensorite's C API: devices, tensors, graphs, lazy arrays, GGUF files and language models.
 *
 * Build with `pkg-config --cflags --libs tensorite`, or `tensorite-static`. To write a back end, see
 * tensorite_backend.h instead.
 *
 * - A call that can fail returns a status, and writes its results through the last arguments only if it succeeds.
 *   A null pointer gives TENSORITE_ERROR_INVALID, except where a comment allows one, for an array of no items, and in
 *   the `_free` functions, which ignore it.
 * - Handles are opaque. Each is freed once, in any order: it keeps alive what it needs. Calls that take a const handle
 *   may run on several threads at once; any other needs the handle to itself. No call keeps a pointer that it is given.
 * - Options start with their own size. Begin with the `_DEFAULTS` initializer and change fields, or pass NULL.
 * - Text is UTF-8. A path is the system's own bytes on Unix, and UTF-8 on Windows.
 * - If a release asks a change of your program, CHANGELOG.md gives it.
 */

#ifndef TENSORITE_H
#define TENSORITE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The library's version, such as "0.1.0". */
const char *tensorite_version(void);

/* Frees an array that a call has made the caller's. */
void tensorite_free(void *memory);

/* ---- Errors ---- */

/* Zero for success. Treat any other value as a failure, whether or not it is listed here. */
typedef int32_t tensorite_status;

enum {
    TENSORITE_SUCCESS = 0,
    TENSORITE_ERROR_INVALID = 1,       /* The request makes no sense: a null pointer, an index out of range. */
    TENSORITE_ERROR_UNSUPPORTED = 2,   /* It makes sense, but this build or device cannot serve it. */
    TENSORITE_ERROR_MALFORMED = 3,     /* A file is damaged, or is not what it was taken for. */
    TENSORITE_ERROR_OUT_OF_MEMORY = 4, /* The device stays usable. */
    TENSORITE_ERROR_DEVICE_LOST = 5,   /* Other devices stay usable. */
    TENSORITE_ERROR_INTERRUPTED = 6,   /* The caller asked for the work to stop. */
    TENSORITE_ERROR_IO = 7,            /* The operating system refused. */
    TENSORITE_ERROR_INTERNAL = 8       /* A fault in Tensorite or in a back end. */
};

/* The cause of this thread's latest failure, or "". It is valid until the thread's next failure. */
const char *tensorite_last_error(void);

/* ---- Registries ---- */

/* The devices of some back ends. Registries share nothing with each other. */
typedef struct tensorite_registry tensorite_registry;

/* Something that computes. It keeps its plug-in loaded, and stays usable after its registry is freed. */
typedef struct tensorite_device tensorite_device;

/* What a new registry starts with. Zero gives an empty one. */
enum {
    /* The back ends that are linked into the library. */
    TENSORITE_REGISTRY_BUILT_IN = 1,
    /* The plug-ins in TENSORITE_BACKEND_PATH, beside the library and the program, and in ../lib/tensorite. */
    TENSORITE_REGISTRY_DISCOVER = 2,
    TENSORITE_REGISTRY_DEFAULT = TENSORITE_REGISTRY_BUILT_IN | TENSORITE_REGISTRY_DISCOVER
};

tensorite_status tensorite_registry_new(uint32_t flags, tensorite_registry **registry);
void tensorite_registry_free(tensorite_registry *registry);

/* Loads one plug-in, which runs its code. It fails if the file is no plug-in or cannot run here. Giving way to a
 * better build of the same back end is no failure. */
tensorite_status tensorite_registry_load(tensorite_registry *registry, const char *file);

/* Loads every library of a folder that is kept for plug-ins. It fails only if the folder cannot be read. */
tensorite_status tensorite_registry_load_folder(tensorite_registry *registry, const char *folder);

tensorite_status tensorite_registry_device_count(const tensorite_registry *registry, size_t *count);

/* These three give a new handle, for tensorite_device_free. The best device is the first of the fastest kind, and
 * never a software one. */
tensorite_status tensorite_registry_device(const tensorite_registry *registry, size_t index, tensorite_device **device);
tensorite_status tensorite_registry_find_device(const tensorite_registry *registry, const char *name,
                                                tensorite_device **device);
tensorite_status tensorite_registry_best_device(const tensorite_registry *registry, tensorite_device **device);

/* What was passed over, and why. The strings are valid until the registry loads again or is freed. */
tensorite_status tensorite_registry_skipped_count(const tensorite_registry *registry, size_t *count);
tensorite_status tensorite_registry_skipped(const tensorite_registry *registry, size_t index, const char **path,
                                            const char **reason);

/* ---- Devices ---- */

/* A back end's identity, in the order that a UUID prints it. Compare two with memcmp. */
typedef struct tensorite_guid {
    uint8_t bytes[16];
} tensorite_guid;

/* Initializers for the GUIDs of Tensorite's own back ends. */
#define TENSORITE_GUID_CPU \
    {{0x6f, 0x1c, 0x52, 0xd8, 0x9b, 0x3e, 0x4a, 0x07, 0x8c, 0x45, 0xe2, 0xa1, 0x70, 0xd9, 0xb3, 0x6c}}
#define TENSORITE_GUID_CUDA \
    {{0x3d, 0x8a, 0x71, 0xc4, 0x5e, 0x0f, 0x4b, 0x92, 0xa6, 0xd3, 0x19, 0xc7, 0xf4, 0x2e, 0x80, 0xb5}}
#define TENSORITE_GUID_HIP \
    {{0xc5, 0x2b, 0x9e, 0x07, 0x14, 0xfa, 0x4d, 0x63, 0xb7, 0xc8, 0x6e, 0x30, 0xa9, 0x1d, 0x5f, 0x42}}
#define TENSORITE_GUID_VULKAN \
    {{0xa4, 0x7e, 0x0c, 0x92, 0x3b, 0x6d, 0x4f, 0x18, 0x9e, 0x25, 0xc8, 0xd1, 0x5f, 0x70, 0x6a, 0xb3}}
#define TENSORITE_GUID_REFERENCE \
    {{0x6f, 0x1d, 0x42, 0xc7, 0x93, 0xab, 0x4e, 0x58, 0xb2, 0x0c, 0x7a, 0x5e, 0x81, 0xd3, 0xf9, 0x64}}

void tensorite_device_free(tensorite_device *device);

/* These strings are valid until the handle is freed. The origin is the plug-in's path, or "built in". */
tensorite_status tensorite_device_name(const tensorite_device *device, const char **name);
tensorite_status tensorite_device_description(const tensorite_device *device, const char **description);
tensorite_status tensorite_device_backend(const tensorite_device *device, const char **backend);
tensorite_status tensorite_device_origin(const tensorite_device *device, const char **origin);

tensorite_status tensorite_device_guid(const tensorite_device *device, tensorite_guid *guid);

/* In bytes, at this moment. TENSORITE_ERROR_UNSUPPORTED if the device cannot tell. */
tensorite_status tensorite_device_memory(const tensorite_device *device, uint64_t *free_bytes, uint64_t *total_bytes);

/* An extra function of the device's back end, valid until the handle is freed. Check the GUID, then cast it to the
 * type that the back end documents. TENSORITE_ERROR_UNSUPPORTED if there is none of this name. */
tensorite_status tensorite_device_function(const tensorite_device *device, const char *name, void (**function)(void));

/* ---- Types ---- */

/* How values are stored: one by one, or quantized in blocks along the innermost axis. The numbers are GGUF's. */
typedef int32_t tensorite_dtype;

enum {
    TENSORITE_F32 = 0, TENSORITE_F16 = 1, TENSORITE_BF16 = 30, TENSORITE_I32 = 26, TENSORITE_I64 = 27,
    TENSORITE_Q4_0 = 2, TENSORITE_Q4_1 = 3, TENSORITE_Q5_0 = 6, TENSORITE_Q5_1 = 7, TENSORITE_Q8_0 = 8,
    TENSORITE_Q2_K = 10, TENSORITE_Q3_K = 11, TENSORITE_Q4_K = 12, TENSORITE_Q5_K = 13, TENSORITE_Q6_K = 14,
    TENSORITE_IQ1_S = 19, TENSORITE_IQ1_M = 29, TENSORITE_IQ2_XXS = 16, TENSORITE_IQ2_XS = 17, TENSORITE_IQ2_S = 22,
    TENSORITE_IQ3_XXS = 18, TENSORITE_IQ3_S = 21, TENSORITE_IQ4_NL = 20, TENSORITE_IQ4_XS = 23,
    TENSORITE_TQ1_0 = 34, TENSORITE_TQ2_0 = 35, TENSORITE_Q1_0 = 41, TENSORITE_Q2_0 = 42,
    TENSORITE_MXFP4 = 39, TENSORITE_NVFP4 = 40, TENSORITE_F8_E4M3 = 43,
    TENSORITE_UNKNOWN_DTYPE = -1 /* Of a tensor in a file, which this release can list but not load. */
};

#define TENSORITE_MAX_RANK 8

/* Lengths are outermost first, as in NumPy: two rows of three floats are {TENSORITE_F32, 2, {2, 3}}. */
typedef struct tensorite_type {
    tensorite_dtype dtype;
    uint32_t rank;
    size_t shape[TENSORITE_MAX_RANK];
} tensorite_type;

tensorite_status tensorite_type_bytes(const tensorite_type *type, size_t *bytes);

/* Convert on the host between floats and any type but the integers. Both sides hold the same whole number of blocks,
 * and do not overlap. */
tensorite_status tensorite_quantize(tensorite_dtype dtype, const float *values, size_t count, void *data, size_t bytes);
tensorite_status tensorite_dequantize(tensorite_dtype dtype, const void *data, size_t bytes, float *values,
                                      size_t count);

/* ---- Tensors ---- */

/* Values in a device's memory, in row-major order. Wherever `bytes` is asked for, it is the whole tensor's. */
typedef struct tensorite_tensor tensorite_tensor;

tensorite_status tensorite_tensor_zeros(const tensorite_device *device, const tensorite_type *type,
                                        tensorite_tensor **tensor);

/* Both copy `data`. A weight is one that will be read many times, which the device may pack for its kernels. */
tensorite_status tensorite_tensor_new(const tensorite_device *device, const tensorite_type *type, const void *data,
                                      size_t bytes, tensorite_tensor **tensor);
tensorite_status tensorite_tensor_weight(const tensorite_device *device, const tensorite_type *type, const void *data,
                                         size_t bytes, tensorite_tensor **tensor);

/* A new handle to the first `length` entries of the outermost axis, in the same memory. */
tensorite_status tensorite_tensor_first(const tensorite_tensor *tensor, size_t length, tensorite_tensor **part);

tensorite_status tensorite_tensor_type(const tensorite_tensor *tensor, tensorite_type *type);
void tensorite_tensor_free(tensorite_tensor *tensor);

/* ---- Graphs ---- */

/* A computation, recorded for later runs. Each op is checked as it is added; after an error, the graph is usable. */
typedef struct tensorite_graph tensorite_graph;

/* A tensor in a graph, which never changes; and one that keeps its contents between runs, such as a cache. Both belong
 * to their graph and are freed with it. Using one counts as using the graph, so only one thread may at a time. */
typedef struct tensorite_value tensorite_value;
typedef struct tensorite_state tensorite_state;

tensorite_status tensorite_graph_new(tensorite_graph **graph);
void tensorite_graph_free(tensorite_graph *graph);

/* Inputs, states and outputs get their tensors by name, from tensorite_executable_bind. A weight is an input. */
tensorite_status tensorite_graph_input(tensorite_graph *graph, const char *name, const tensorite_type *type,
                                       tensorite_value **value);
tensorite_status tensorite_graph_state(tensorite_graph *graph, const char *name, const tensorite_type *type,
                                       tensorite_state **state);
tensorite_status tensorite_graph_output(tensorite_graph *graph, const char *name, tensorite_value *value);

/* A copy of F32 or I32 values, which needs no binding. */
tensorite_status tensorite_graph_constant(tensorite_graph *graph, const tensorite_type *type, const void *data,
                                          size_t bytes, tensorite_value **value);

tensorite_status tensorite_value_type(tensorite_value *value, tensorite_type *type);

/* Reads and writes take effect in the order of the calls, and writes convert to the state's type. `set_rows` stores
 * each row of `rows` in the row that its id names. */
tensorite_status tensorite_state_read(tensorite_state *state, tensorite_value **value);
tensorite_status tensorite_state_assign(tensorite_state *state, tensorite_value *value);
tensorite_status tensorite_state_set_rows(tensorite_state *state, tensorite_value *rows, tensorite_value *ids);

/* ---- Ops ----
 *
 * Each adds a value to its operands' graph, or makes a lazy array of lazy arrays. Arithmetic takes any float type, and
 * gives F32. Axes count from the outermost, which is 0. */

enum {
    TENSORITE_NEG = 0, TENSORITE_ABS = 1, TENSORITE_SIGN = 2, TENSORITE_STEP = 3, TENSORITE_SQR = 4, TENSORITE_SQRT = 5,
    TENSORITE_EXP = 6, TENSORITE_EXPM1 = 7, TENSORITE_LOG = 8, TENSORITE_LOG1P = 9, TENSORITE_SIN = 10,
    TENSORITE_COS = 11, TENSORITE_FLOOR = 12, TENSORITE_CEIL = 13, TENSORITE_TRUNC = 14, TENSORITE_ROUND = 15,
    TENSORITE_TANH = 16, TENSORITE_SIGMOID = 17, TENSORITE_HARD_SIGMOID = 18, TENSORITE_RELU = 19, TENSORITE_ELU = 20,
    TENSORITE_SILU = 21, TENSORITE_HARD_SWISH = 22, TENSORITE_SOFTPLUS = 23,
    TENSORITE_GELU = 24, TENSORITE_GELU_ERF = 25, TENSORITE_GELU_QUICK = 26, /* By tanh, exact, and by sigmoid. */
    /* Of each innermost row. ARGMAX gives I32. */
    TENSORITE_SOFTMAX = 27, TENSORITE_LOG_SOFTMAX = 28, TENSORITE_ARGMAX = 29
};
tensorite_status tensorite_unary(int32_t op, tensorite_value *x, tensorite_value **y);

/* Operands broadcast as in NumPy. A comparison gives 1 or 0. `select` gives `a` where the condition is not 0. */
enum {
    TENSORITE_ADD = 0, TENSORITE_SUB = 1, TENSORITE_MUL = 2, TENSORITE_DIV = 3, TENSORITE_MAXIMUM = 4,
    TENSORITE_MINIMUM = 5, TENSORITE_LESS = 6, TENSORITE_GREATER = 7, TENSORITE_EQUAL = 8
};
tensorite_status tensorite_binary(int32_t op, tensorite_value *a, tensorite_value *b, tensorite_value **y);
tensorite_status tensorite_select(tensorite_value *condition, tensorite_value *a, tensorite_value *b,
                                  tensorite_value **y);

tensorite_status tensorite_affine(tensorite_value *x, float scale, float bias, tensorite_value **y);
tensorite_status tensorite_clamp(tensorite_value *x, float min, float max, tensorite_value **y);
tensorite_status tensorite_leaky_relu(tensorite_value *x, float slope, tensorite_value **y);
tensorite_status tensorite_cast(tensorite_value *x, tensorite_dtype dtype, tensorite_value **y);

/* The axis keeps a length of 1; for CUMSUM, its own. */
enum { TENSORITE_SUM = 0, TENSORITE_MEAN = 1, TENSORITE_MAX = 2, TENSORITE_MIN = 3, TENSORITE_CUMSUM = 4 };
tensorite_status tensorite_reduce(int32_t op, tensorite_value *x, size_t axis, tensorite_value **y);

/* Of each innermost row, with no weight or bias. A group norm takes [batch, space.., channels]. */
enum { TENSORITE_LAYER_NORM = 0, TENSORITE_RMS_NORM = 1, TENSORITE_L2_NORM = 2 };
tensorite_status tensorite_norm(int32_t op, tensorite_value *x, float eps, tensorite_value **y);
tensorite_status tensorite_group_norm(tensorite_value *x, size_t groups, float eps, tensorite_value **y);

/* Indices into each innermost row, as I32. `top_k` has the largest first. */
tensorite_status tensorite_top_k(tensorite_value *x, size_t k, tensorite_value **y);
tensorite_status tensorite_argsort(tensorite_value *x, bool descending, tensorite_value **y);

/* NumPy's product: [.., m, k] and [.., k, n] give [.., m, n]. */
tensorite_status tensorite_matmul(tensorite_value *a, tensorite_value *b, tensorite_value **y);

/* The product with a layer's weights, which may be quantized: [.., k] and [n, k] give [.., n]. */
tensorite_status tensorite_linear(tensorite_value *x, tensorite_value *weights, tensorite_value **y);

/* Each row of [t, u, k] times the one of `experts`, [e, n, k], that `ids`, [t, u], names for it. */
tensorite_status tensorite_expert_matmul(tensorite_value *x, tensorite_value *experts, tensorite_value *ids,
                                         tensorite_value **y);

/* The rows that the ids name: [r, width] and [n] give [n, width]. The table may be quantized. */
tensorite_status tensorite_get_rows(tensorite_value *table, tensorite_value *ids, tensorite_value **y);

/* A copy of the table in which the rows that `ids` names are `rows`. If the table is a lazy array that is freed before
 * the result is computed, no copy is made. */
tensorite_status tensorite_with_rows(tensorite_value *table, tensorite_value *rows, tensorite_value *ids,
                                     tensorite_value **y);

/* What lies at these indices of an axis. The shape of `ids` takes the axis's place. */
tensorite_status tensorite_take(tensorite_value *x, size_t axis, tensorite_value *ids, tensorite_value **y);

/* Zeros above, or below, a diagonal of the two innermost axes. The main diagonal is 0, and those above it count up. */
enum { TENSORITE_TRIL = 0, TENSORITE_TRIU = 1 };
tensorite_status tensorite_triangle(int32_t op, tensorite_value *x, ptrdiff_t diagonal, tensorite_value **y);

/* Axis i of a permuted value is axes[i] of `x`. A slice takes every `step`th entry from `start` to before `end`. */
tensorite_status tensorite_reshape(tensorite_value *x, const size_t *shape, size_t rank, tensorite_value **y);
tensorite_status tensorite_broadcast(tensorite_value *x, const size_t *shape, size_t rank, tensorite_value **y);
tensorite_status tensorite_permute(tensorite_value *x, const size_t *axes, size_t rank, tensorite_value **y);
tensorite_status tensorite_slice(tensorite_value *x, size_t axis, size_t start, size_t end, size_t step,
                                 tensorite_value **y);
tensorite_status tensorite_flip(tensorite_value *x, size_t axis, tensorite_value **y);
tensorite_status tensorite_roll(tensorite_value *x, size_t axis, ptrdiff_t shift, tensorite_value **y);
tensorite_status tensorite_concat(tensorite_value *const *parts, size_t count, size_t axis, tensorite_value **y);

/* Only TENSORITE_PAD_VALUE reads `fill`. */
enum { TENSORITE_PAD_VALUE = 0, TENSORITE_PAD_REFLECT = 1, TENSORITE_PAD_CIRCULAR = 2, TENSORITE_PAD_EDGE = 3 };
tensorite_status tensorite_pad(tensorite_value *x, size_t axis, size_t before, size_t after, int32_t mode, float fill,
                               tensorite_value **y);

/* As in PyTorch's `interpolate`. The aligned ones keep the first and last values where they are. */
enum {
    TENSORITE_RESIZE_NEAREST = 0, TENSORITE_RESIZE_LINEAR = 1, TENSORITE_RESIZE_LINEAR_ALIGNED = 2,
    TENSORITE_RESIZE_LINEAR_ANTIALIASED = 3, TENSORITE_RESIZE_CUBIC = 4, TENSORITE_RESIZE_CUBIC_ALIGNED = 5
};
tensorite_status tensorite_resize(tensorite_value *x, size_t axis, size_t length, int32_t mode, tensorite_value **y);

/* How a kernel moves along each of the 1 to 3 space axes. Entries for axes that the value lacks are not read. */
typedef struct tensorite_window_options {
    size_t size;
    size_t stride[3];
    size_t padding[3]; /* On each side. */
    size_t dilation[3];
} tensorite_window_options;

#define TENSORITE_WINDOW_DEFAULTS {sizeof(tensorite_window_options), {1, 1, 1}, {0, 0, 0}, {1, 1, 1}}

/* Channels come last: `x` is [batch, space.., channels], and the weights [out, kernel.., channels / groups].
 * A transposed convolution has one group. */
enum { TENSORITE_CONV = 0, TENSORITE_CONV_TRANSPOSE = 1 };
tensorite_status tensorite_conv(int32_t op, tensorite_value *x, tensorite_value *weights,
                                const tensorite_window_options *options, tensorite_value **y);

/* `kernel` has a length for each space axis. In a mean, padding counts as zeros. */
enum { TENSORITE_MAX_POOL = 0, TENSORITE_AVG_POOL = 1 };
tensorite_status tensorite_pool(int32_t op, tensorite_value *x, const size_t *kernel, size_t count,
                                const tensorite_window_options *options, tensorite_value **y);

/* Pair i of a head is (2i, 2i + 1), as in llama's GGUF files, or (i, i + dims / 2), as in GPT-NeoX and Qwen. */
enum { TENSORITE_ROPE_INTERLEAVED = 0, TENSORITE_ROPE_HALVES = 1, TENSORITE_ROPE_SECTIONED = 2 };

/* Pair i turns by position * scale * base^(-2i / dims) / factors[i], and is multiplied by `magnitude`. */
typedef struct tensorite_rope_options {
    size_t size;
    size_t dims; /* How many values of each head turn. 0 is all. */
    int32_t layout;
    float base, scale, magnitude;
} tensorite_rope_options;

#define TENSORITE_ROPE_DEFAULTS {sizeof(tensorite_rope_options), 0, TENSORITE_ROPE_INTERLEAVED, 10000.0f, 1.0f, 1.0f}

/* `x` is [.., t, heads, d], and `positions` integers [t]. `factors` is F32 [dims / 2], or NULL.
 * TENSORITE_ROPE_SECTIONED pairs halves too, and gives each pair a position: `positions` is then [t, dims / 2]. */
tensorite_status tensorite_rope(tensorite_value *x, tensorite_value *positions, tensorite_value *factors,
                                const tensorite_rope_options *options, tensorite_value **y);

/* Any other rotary embedding: the first pairs of each innermost row, turned by `angles`, [.., pairs]. */
tensorite_status tensorite_rotate(tensorite_value *x, int32_t layout, tensorite_value *angles, tensorite_value **y);

/* Queries [.., t, heads, d], keys [.., s, kv_heads, d] and values [.., s, kv_heads, e] give [.., t, heads, e].
 * The mask is NULL; or floats [.., t, heads, s], which are added to the scaled scores; or integers [.., t], the last
 * key that each query sees, which in a causal model is its position; or integers [.., t, 2], the first and the last. */
tensorite_status tensorite_attention(tensorite_value *queries, tensorite_value *keys, tensorite_value *values,
                                     tensorite_value *mask, float scale, tensorite_value **y);

typedef struct tensorite_attention_options {
    size_t size;
    size_t page_length; /* The keys in a page of the cache. 0 is no pages. */
    float soft_cap;     /* Unless it is 0, a scaled score x becomes soft_cap * tanh(x / soft_cap). */
} tensorite_attention_options;

#define TENSORITE_ATTENTION_DEFAULTS {sizeof(tensorite_attention_options), 0, 0.0f}

/* tensorite_attention, and more. `sinks` is NULL, or floats [heads]: one more score a head, whose value is zeros.
 * `pages` is NULL, or with a page length, integers [.., n]: the pages whose keys, in that order, the mask counts. */
tensorite_status tensorite_attention_with(tensorite_value *queries, tensorite_value *keys, tensorite_value *values,
                                          tensorite_value *mask, tensorite_value *sinks, tensorite_value *pages,
                                          float scale, const tensorite_attention_options *options, tensorite_value **y);

enum { TENSORITE_RECURRENCE_LINEAR = 0, TENSORITE_RECURRENCE_DELTA = 1, TENSORITE_RECURRENCE_CONVOLUTION = 2 };

/* Carries F32 slots of states through sequences whose tokens lie end to end, in one step. `starts`, `from` and `to` are
 * integers with an item for each sequence: its first token, the slot that it starts from or -1 for zeros, and the slot
 * for its last state or -1 for none. No other sequence may name that slot.
 *
 * LINEAR, as in Mamba: `inputs` is queries, keys and log-decays, which broadcast to [t, heads.., d], values
 * [t, heads.., e] and rates [t, heads..]; the states are [slots, heads.., e, d]. For each token a state becomes
 * state * exp(log-decay) + rate * value * key', and `y` gets scale * state * query.
 * DELTA, the gated delta rule: the same, but the decayed state gains rate * (value - state * key) * key'.
 * CONVOLUTION: `inputs` is x [t, channels] and weights [channels, width], and the states [slots, channels, width - 1]
 * hold the latest values of x. It has no scale. */
tensorite_status tensorite_recurrence(int32_t op, tensorite_state *states, tensorite_value *const *inputs, size_t count,
                                      tensorite_value *starts, tensorite_value *from, tensorite_value *to, float scale,
                                      tensorite_value **y);

/* The scan of state-space and linear-attention models, from the state `first`, [batch, heads, e, d], to `last`. For
 * each token it becomes state * decay + value * key', and `y` gets its product with the query. Queries and keys are
 * [batch, t, heads, d]; values and `y` are [batch, t, heads, e]; decays are like the keys, or end in 1.
 * `rates` is NULL, or [batch, t, heads, 1] for the gated delta rule, which stores rate * (value - state * key). */
tensorite_status tensorite_linear_attention(tensorite_value *first, tensorite_value *queries, tensorite_value *keys,
                                            tensorite_value *values, tensorite_value *decays, tensorite_value *rates,
                                            tensorite_value **y, tensorite_value **last);

/* ---- Sessions ---- */

/* Compiles graphs and runs them in order. Use one for each thread that computes. */
typedef struct tensorite_session tensorite_session;

/* A compiled graph, with the tensors that are bound to it. It runs only in the session that compiled it. */
typedef struct tensorite_executable tensorite_executable;

typedef struct tensorite_session_options {
    size_t size;
    size_t threads; /* On the host, the caller's included. 0 is as many as affinity and quotas allow. */
} tensorite_session_options;

#define TENSORITE_SESSION_DEFAULTS {sizeof(tensorite_session_options), 0}

/* Tensors lie on the first device. The others run the ops that it lacks. */
tensorite_status tensorite_session_new(tensorite_device *const *devices, size_t count,
                                       const tensorite_session_options *options, tensorite_session **session);

/* Waits for its runs. */
void tensorite_session_free(tensorite_session *session);

/* Plans the graph, and reserves the memory that a run needs. The graph is not needed afterwards. */
tensorite_status tensorite_session_compile(tensorite_session *session, tensorite_graph *graph,
                                           tensorite_executable **executable);

/* It may return before the work ends. If that then fails, the next of the three calls below gives the error. */
tensorite_status tensorite_session_run(tensorite_session *session, tensorite_executable *executable);

/* These wait for the session's runs. A quantized tensor's bytes are its blocks, as in a GGUF file. */
tensorite_status tensorite_session_synchronize(tensorite_session *session);
tensorite_status tensorite_session_write(tensorite_session *session, const tensorite_tensor *tensor, const void *data,
                                         size_t bytes);
tensorite_status tensorite_session_read(tensorite_session *session, const tensorite_tensor *tensor, void *data,
                                        size_t bytes);

/* Gives an input, state or output its tensor, until another replaces it. Outputs with none get one at the first run. */
tensorite_status tensorite_executable_bind(tensorite_executable *executable, const char *name,
                                           const tensorite_tensor *tensor);

/* A new handle to an output's tensor, which each run overwrites. */
tensorite_status tensorite_executable_output(const tensorite_executable *executable, const char *name,
                                             tensorite_tensor **tensor);
void tensorite_executable_free(tensorite_executable *executable);

/* ---- Lazy arrays ----
 *
 * A lazy array is a tensorite_value with no graph of yours: it is computed when it is read, with a plan that is cached
 * by its structure. Every op but tensorite_recurrence takes them, and so does tensorite_value_type. Each is the
 * caller's to free, an op's result too. Threads may share them. */

/* Computes arrays in a session of its own, and keeps their plans. */
typedef struct tensorite_evaluator tensorite_evaluator;

tensorite_status tensorite_evaluator_new(tensorite_device *const *devices, size_t count,
                                         const tensorite_session_options *options, tensorite_evaluator **evaluator);
void tensorite_evaluator_free(tensorite_evaluator *evaluator);

/* A copy of values of any type. The device packs them if a product takes them as its weights. */
tensorite_status tensorite_array_new(const tensorite_evaluator *evaluator, const tensorite_type *type, const void *data,
                                     size_t bytes, tensorite_value **array);
void tensorite_array_free(tensorite_value *array);

/* Computes arrays in one run. Those on the way to them that are not freed yet are kept too, so free them first. */
tensorite_status tensorite_array_evaluate(tensorite_value *const *arrays, size_t count);

/* These compute the array if need be. The text is as NumPy prints it, and is yours, for tensorite_free. */
tensorite_status tensorite_array_read(tensorite_value *array, void *data, size_t bytes);
tensorite_status tensorite_array_text(tensorite_value *array, char **text);

/* It is lent the arguments, and makes a new array of one number, which it hands over. */
typedef tensorite_status (*tensorite_array_function)(void *user, tensorite_value *const *arguments,
                                                     tensorite_value **result);

/* Calls the function once, and gives its result and `count` gradients. `user` may be NULL. */
tensorite_status tensorite_array_grad(tensorite_array_function function, void *user, tensorite_value *const *arguments,
                                      size_t count, tensorite_value **result, tensorite_value **gradients);

/* ---- GGUF files ---- */

/* A file that is open for reading, and must not change meanwhile. What it lends is valid until it is freed. */
typedef struct tensorite_gguf tensorite_gguf;

/* What the items of an entry are. The numbers are GGUF's. */
enum {
    TENSORITE_GGUF_U8 = 0, TENSORITE_GGUF_I8 = 1, TENSORITE_GGUF_U16 = 2, TENSORITE_GGUF_I16 = 3,
    TENSORITE_GGUF_U32 = 4, TENSORITE_GGUF_I32 = 5, TENSORITE_GGUF_U64 = 10, TENSORITE_GGUF_I64 = 11,
    TENSORITE_GGUF_F32 = 6, TENSORITE_GGUF_F64 = 12,
    TENSORITE_GGUF_BOOL = 7,   /* One byte each. */
    TENSORITE_GGUF_STRING = 8, /* Each a tensorite_string. */
    TENSORITE_GGUF_ARRAY = 9   /* Each a tensorite_gguf_entry that is an array, and whose key means nothing. */
};

/* It may hold zeros. One that the library lends also has a zero after its end. */
typedef struct tensorite_string {
    const char *data;
    size_t length;
} tensorite_string;

/* A key of the metadata, with its value. */
typedef struct tensorite_gguf_entry {
    const char *key;
    int32_t kind;
    uint32_t is_array; /* If it is 0, the count is 1. */
    size_t count;
    const void *data;
} tensorite_gguf_entry;

typedef struct tensorite_gguf_tensor {
    const char *name;
    tensorite_type type;
} tensorite_gguf_tensor;

/* Reads and checks the header. For a split model, name its first part. */
tensorite_status tensorite_gguf_open(const char *path, tensorite_gguf **gguf);
void tensorite_gguf_free(tensorite_gguf *gguf);

/* All the metadata, and all the tensors, in the file's order. */
tensorite_status tensorite_gguf_entries(const tensorite_gguf *gguf, const tensorite_gguf_entry **entries,
                                        size_t *count);
tensorite_status tensorite_gguf_tensors(const tensorite_gguf *gguf, const tensorite_gguf_tensor **tensors,
                                        size_t *count);

/* Gives NULL if there is no such key. */
tensorite_status tensorite_gguf_find(const tensorite_gguf *gguf, const char *key, const tensorite_gguf_entry **entry);

/* An integer of any width, any number, and a string. A key that is missing or is something else gives
 * TENSORITE_ERROR_MALFORMED, and so does a missing tensor below. */
tensorite_status tensorite_gguf_integer(const tensorite_gguf *gguf, const char *key, int64_t *value);
tensorite_status tensorite_gguf_number(const tensorite_gguf *gguf, const char *key, double *value);
tensorite_status tensorite_gguf_string(const tensorite_gguf *gguf, const char *key, const char **value);

/* A tensor's type; its bytes, mapped from the file; and a copy on a device, as a weight. */
tensorite_status tensorite_gguf_type(const tensorite_gguf *gguf, const char *name, tensorite_type *type);
tensorite_status tensorite_gguf_data(const tensorite_gguf *gguf, const char *name, const void **data, size_t *bytes);
tensorite_status tensorite_gguf_load(const tensorite_gguf *gguf, const char *name, const tensorite_device *device,
                                     tensorite_tensor **tensor);

/* A file that is being written. It appears at its path, whole, only when tensorite_writer_finish succeeds. */
typedef struct tensorite_writer tensorite_writer;

/* A key that comes twice takes its last value. */
tensorite_status tensorite_writer_new(const char *path, const tensorite_gguf_entry *entries, size_t entry_count,
                                      const tensorite_gguf_tensor *tensors, size_t tensor_count,
                                      tensorite_writer **writer);

/* The tensors' next bytes, in order and with no padding. A piece may be part of a tensor, or span several. */
tensorite_status tensorite_writer_write(tensorite_writer *writer, const void *data, size_t bytes);

/* It fails if a tensor lacks bytes. Either way, all that is left to do is to free the writer. */
tensorite_status tensorite_writer_finish(tensorite_writer *writer);
void tensorite_writer_free(tensorite_writer *writer);

/* ---- Language models ---- */

/* A model's weights on its devices. */
typedef struct tensorite_model tensorite_model;

/* One sequence of tokens with its attention cache. The contexts of a model share its weights. */
typedef struct tensorite_context tensorite_context;

/* Which tokens' logits are wanted. */
enum { TENSORITE_LOGITS_NONE = 0, TENSORITE_LOGITS_LAST = 1, TENSORITE_LOGITS_ALL = 2 };

typedef struct tensorite_model_options {
    size_t size;
    tensorite_device *const *devices; /* Those that take layers, in order. With none, the registry's best. */
    size_t device_count;
    const double *shares; /* Each device's proportion of the layers. With none, by their free memory. */
    size_t share_count;
    size_t gpu_layers; /* The most layers that are not on the CPU. */
} tensorite_model_options;

#define TENSORITE_MODEL_DEFAULTS {sizeof(tensorite_model_options), NULL, 0, NULL, 0, SIZE_MAX}

typedef struct tensorite_context_options {
    size_t size;
    size_t length;         /* The most tokens that the sequence may hold. */
    size_t batch;          /* The most tokens that are computed at once. Working memory grows with it. */
    size_t threads;        /* As for a session. */
    tensorite_dtype cache; /* F16, Q8_0 or Q4_0. */
    int32_t logits;        /* The most that will be asked for, so that loading leaves room for them. */
} tensorite_context_options;

#define TENSORITE_CONTEXT_DEFAULTS \
    {sizeof(tensorite_context_options), 4096, 512, 0, TENSORITE_F16, TENSORITE_LOGITS_LAST}

/* Spreads the layers so that one context of these options fits beside them. What the devices cannot hold or compute
 * goes to the registry's CPU. The file is not needed afterwards. */
tensorite_status tensorite_model_load(const tensorite_registry *registry, const tensorite_gguf *gguf,
                                      const tensorite_model_options *options, const tensorite_context_options *context,
                                      tensorite_model **model);
/* The model as a LoRA adapter changes it, in place of any adapter that it has. The two share all other weights, and
 * each is freed on its own. The file is not needed afterwards. */
tensorite_status tensorite_model_with_adapter(const tensorite_model *model, const tensorite_gguf *adapter,
                                              tensorite_model **adapted);
void tensorite_model_free(tensorite_model *model);

enum {
    TENSORITE_MODEL_VOCABULARY = 0,      /* The logits of one token. */
    TENSORITE_MODEL_TRAINED_CONTEXT = 1, /* The longest sequence that it was trained for. */
    TENSORITE_MODEL_LAYERS = 2,
    TENSORITE_MODEL_WIDTH = 3
};

tensorite_status tensorite_model_size(const tensorite_model *model, int32_t which, size_t *size);

tensorite_status tensorite_context_new(const tensorite_model *model, const tensorite_context_options *options,
                                       tensorite_context **context);
void tensorite_context_free(tensorite_context *context);

/* Appends tokens, and lends the wanted logits, [tokens, vocabulary], until the context is fed again or freed. With
 * TENSORITE_LOGITS_NONE, the last two may both be NULL. After an error the sequence is as it was. */
tensorite_status tensorite_context_feed(tensorite_context *context, const uint32_t *tokens, size_t count,
                                        int32_t wanted, const float **logits, size_t *logit_count);

/* The tokens so far, valid until the context is fed, truncated or freed. */
tensorite_status tensorite_context_tokens(const tensorite_context *context, const uint32_t **tokens, size_t *count);

/* Forgets all but the first `length` tokens. */
tensorite_status tensorite_context_truncate(tensorite_context *context, size_t length);

/* Makes room for `length` tokens, unless there is that much. The tokens and their cache are kept, also on failure. */
tensorite_status tensorite_context_grow(tensorite_context *context, size_t length);

/* ---- Text ---- */

/* A file's vocabulary and chat template. */
typedef struct tensorite_tokenizer tensorite_tokenizer;

/* Turns tokens into text as they arrive, and holds back a character until its last byte has come. */
typedef struct tensorite_decoder tensorite_decoder;

tensorite_status tensorite_tokenizer_new(const tensorite_gguf *gguf, tensorite_tokenizer **tokenizer);

/* From the contents of a tokenizer.json, which are not kept. It has no chat template. */
tensorite_status tensorite_tokenizer_from_json(const char *json, size_t length, tensorite_tokenizer **tokenizer);

void tensorite_tokenizer_free(tensorite_tokenizer *tokenizer);

/* How many tokens there are. A model may have more logits, as padding: do not sample from those. */
tensorite_status tensorite_tokenizer_size(const tensorite_tokenizer *tokenizer, size_t *size);

/* Whether generation stops at this token. */
tensorite_status tensorite_tokenizer_ends_turn(const tensorite_tokenizer *tokenizer, uint32_t token, bool *ends);

enum {
    TENSORITE_TEXT_PLAIN = 0, /* No control token is added, and none is read. */
    TENSORITE_TEXT_PROMPT = 1 /* From a trusted author: control tokens are read, and any start token comes once. */
};

/* `role` is "system", "user", "assistant", or another that the template knows. `content` is always plain text. */
typedef struct tensorite_message {
    const char *role;
    const char *content;
} tensorite_message;

/* The results of these three are the caller's, for tensorite_free. Text has a zero after its end. */
tensorite_status tensorite_tokenizer_encode(const tensorite_tokenizer *tokenizer, int32_t kind, const char *text,
                                            size_t length, uint32_t **tokens, size_t *count);
tensorite_status tensorite_tokenizer_decode(const tensorite_tokenizer *tokenizer, const uint32_t *tokens, size_t count,
                                            char **text, size_t *length);

/* Lays out a conversation and opens the assistant's turn. `jinja` is a chat template, or NULL for the file's own:
 * TENSORITE_ERROR_UNSUPPORTED if it has none. */
tensorite_status tensorite_tokenizer_encode_chat(const tensorite_tokenizer *tokenizer, const char *jinja,
                                                 const tensorite_message *messages, size_t message_count,
                                                 uint32_t **tokens, size_t *count);

tensorite_status tensorite_decoder_new(const tensorite_tokenizer *tokenizer, tensorite_decoder **decoder);
void tensorite_decoder_free(tensorite_decoder *decoder);

/* The text that a token completes, which may be none; and what was held back, after which the decoder starts afresh.
 * The text has a zero after its end, and is valid until the decoder's next call. */
tensorite_status tensorite_decoder_push(tensorite_decoder *decoder, uint32_t token, const char **text, size_t *length);
tensorite_status tensorite_decoder_finish(tensorite_decoder *decoder, const char **text, size_t *length);

/* ---- Embeddings and reranking ---- */

/* An encoder or a decoder, with its tokenizer. It gives texts their vectors, or if it is a reranker, scores documents
 * for a query. */
typedef struct tensorite_encoder tensorite_encoder;

enum { TENSORITE_POOLING_OWN = 0, TENSORITE_POOLING_MEAN = 1, TENSORITE_POOLING_CLS = 2, TENSORITE_POOLING_LAST = 3 };

typedef struct tensorite_encoder_options {
    size_t size;
    const tensorite_device *device; /* NULL for the registry's best. The CPU takes the ops that it lacks. */
    size_t length;                  /* Longer sequences lose their ends. 0 cuts where the model's authors do. */
    size_t batch;                   /* The most tokens that are computed at once. 0 suits the device. */
    size_t threads;                 /* As for a session. */
    int32_t pooling;                /* A reranker ignores it. */
} tensorite_encoder_options;

#define TENSORITE_ENCODER_DEFAULTS {sizeof(tensorite_encoder_options), NULL, 0, 0, 0, TENSORITE_POOLING_OWN}

tensorite_status tensorite_encoder_load(const tensorite_registry *registry, const tensorite_gguf *gguf,
                                        const tensorite_encoder_options *options, tensorite_encoder **encoder);
void tensorite_encoder_free(tensorite_encoder *encoder);

/* The values in a vector, or 0 for a reranker. */
tensorite_status tensorite_encoder_width(const tensorite_encoder *encoder, size_t *width);

/* Writes a unit vector for each text, as [count, width]. Texts of like length run together, so pass many at once. */
tensorite_status tensorite_encoder_embed(tensorite_encoder *encoder, const char *const *texts, size_t count,
                                         float *vectors);

/* Writes a score for each document, in their order: the higher, the more relevant. */
tensorite_status tensorite_encoder_rerank(tensorite_encoder *encoder, const char *query, const char *const *documents,
                                          size_t count, float *scores);

/* ---- Sampling ---- */

typedef struct tensorite_sampler tensorite_sampler;

/* The penalty applies first, then top-k, top-p and min-p, and the temperature last. */
typedef struct tensorite_sampler_options {
    size_t size;
    size_t top_k;         /* 0 keeps all. */
    float temperature;    /* 0 always takes the likeliest token. */
    float top_p;          /* 1 keeps all. */
    float min_p;          /* 0 keeps all. */
    float repeat_penalty; /* 1 does nothing. */
    size_t repeat_window; /* How many of the history's last tokens the penalty applies to. */
    uint64_t seed;        /* UINT64_MAX takes a random one. */
} tensorite_sampler_options;

#define TENSORITE_SAMPLER_DEFAULTS {sizeof(tensorite_sampler_options), 40, 0.8f, 0.95f, 0.05f, 1.0f, 64, UINT64_MAX}

tensorite_status tensorite_sampler_new(const tensorite_sampler_options *options, tensorite_sampler **sampler);

/* A sampler with a model's own defaults, from its `general.sampling.*` keys. The seed is as above. */
tensorite_status tensorite_sampler_from_gguf(const tensorite_gguf *gguf, uint64_t seed, tensorite_sampler **sampler);

void tensorite_sampler_free(tensorite_sampler *sampler);

/* The token to follow `history`, which may be empty. */
tensorite_status tensorite_sampler_sample(tensorite_sampler *sampler, const float *logits, size_t logit_count,
                                          const uint32_t *history, size_t history_count, uint32_t *token);

/* ---- Chat ---- */

/* Generates for any number of requests at once, on a thread of its own, and reuses the prefixes that they share. */
typedef struct tensorite_engine tensorite_engine;

/* The events that answer one request. Freeing it cancels the request. */
typedef struct tensorite_reply tensorite_reply;

typedef struct tensorite_engine_options {
    size_t size;
    size_t longest;               /* The most tokens in a prompt and its reply. 0 for the model's trained length. */
    size_t sequences;             /* The most requests that run at once. Others wait. */
    size_t cache_tokens;          /* The most tokens in the cache. 0 for what the devices have room for. */
    const tensorite_model *draft; /* A small model with the same tokens, for speculation, or NULL. */
    bool speculate;               /* It never changes the distribution of the output. */
} tensorite_engine_options;

#define TENSORITE_ENGINE_DEFAULTS {sizeof(tensorite_engine_options), 0, 256, 0, NULL, true}

/* `gguf` is the model's file, for its tokenizer and template. The `length` of `context`, which may be NULL, is only the
 * cache's size at first. */
tensorite_status tensorite_engine_new(const tensorite_model *model, const tensorite_gguf *gguf,
                                      const tensorite_engine_options *options, const tensorite_context_options *context,
                                      tensorite_engine **engine);
void tensorite_engine_free(tensorite_engine *engine);

typedef struct tensorite_reply_options {
    size_t size;
    size_t max_tokens;
    const tensorite_sampler *sampler; /* Only its options are used. NULL for the model's own. */
    const char *const *stop;          /* The answer ends before the first of these that it has. */
    size_t stop_count;
    const char *json_schema; /* What the answer must satisfy, or NULL. */
} tensorite_reply_options;

#define TENSORITE_REPLY_DEFAULTS {sizeof(tensorite_reply_options), SIZE_MAX, NULL, NULL, 0, NULL}

/* Asks for the assistant's next turn, and returns without waiting for it. */
tensorite_status tensorite_engine_chat(const tensorite_engine *engine, const tensorite_message *messages,
                                       size_t message_count, const tensorite_reply_options *options,
                                       tensorite_reply **reply);
/* The same for a JSON object with `messages`, and perhaps `tools` and `chat_template_kwargs`. */
tensorite_status tensorite_engine_chat_json(const tensorite_engine *engine, const char *json,
                                            const tensorite_reply_options *options, tensorite_reply **reply);

/* Pass over a kind that you do not know. */
enum {
    TENSORITE_EVENT_FINISH = 0,        /* The last. Its text is the stop string, if one ended the answer. */
    TENSORITE_EVENT_TEXT = 1,          /* More of the answer, in whole characters. */
    TENSORITE_EVENT_REASONING = 2,     /* More of what the model thinks before that. */
    TENSORITE_EVENT_TOOL_CALL = 3,     /* A call begins. Its text is the tool's name. */
    TENSORITE_EVENT_TOOL_ARGUMENTS = 4 /* More of a call's arguments, which together are JSON text. */
};

enum {
    TENSORITE_FINISH_END_OF_TURN = 0,
    TENSORITE_FINISH_TOOL_CALLS = 1,
    TENSORITE_FINISH_STOP = 2,
    TENSORITE_FINISH_MAX_TOKENS = 3,
    TENSORITE_FINISH_CONTEXT_FULL = 4
};

typedef struct tensorite_event {
    int32_t kind;
    int32_t reason;   /* Of the finish. */
    const char *text; /* With a zero after its end. It is valid until the reply's next call. */
    size_t length;
    size_t call;                                       /* The number of a tool's call, from 0. */
    size_t prompt_tokens, cached_tokens, reply_tokens; /* Of the finish. The cached ones are among the prompt's. */
} tensorite_event;

/* Waits for the next event. None follows the finish, or an error. */
tensorite_status tensorite_reply_next(tensorite_reply *reply, tensorite_event *event);
void tensorite_reply_free(tensorite_reply *reply);

#ifdef __cplusplus
}
#endif

#endif
