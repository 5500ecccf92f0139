/* The interface between Tensorite (the host) and a back end in a library of its own (a plug-in).
 *
 * A plug-in defines one function, tensorite_backend_entry, and links to nothing of Tensorite's. The guide is
 * docs/backends.md, and examples/c-backend is a whole back end.
 *
 * Growth   Every struct starts with its size, which the side that fills it sets to sizeof. Fields are only ever added
 *          at the end, and zero or NULL always means "absent". The host reads what it knows of a struct and takes
 *          zeros for what is missing. A plug-in tests a field that is newer than its oldest host with TSB_HAS.
 * Memory   Each side frees only what it allocated. A pointer is valid until the call that it was passed to returns,
 *          unless its description says otherwise. Strings are UTF-8 and end with a zero byte.
 * Errors   A call that fails has made nothing: the host ignores all that it gave but the message. No exception, panic
 *          or longjmp may leave a call.
 * Lives    The host frees plans before their stream, streams and buffers before their device, and devices before
 *          their back end. It never unloads the library, and the process may exit with any of these still open.
 * Streams  The runs of one stream execute in order, each after the one before has ended, and its plans share their
 *          working memory: it holds what the largest needs. Any call may come while work is in flight.
 * Threads  Calls come from any thread, and at once, with two exceptions. Calls on one stream or its plans come one at
 *          a time. A call that writes to a buffer never overlaps another call that uses that buffer.
 */

#ifndef TENSORITE_BACKEND_H
#define TENSORITE_BACKEND_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Changes only when growth is not enough. A host refuses a plug-in of another version. */
#define TSB_ABI_VERSION 1

/* Whether the struct that the other side filled is long enough to have this field. */
#define TSB_HAS(type, pointer, field) ((pointer)->size >= offsetof(type, field) + sizeof((pointer)->field))

/* Handles. The plug-in defines these structs, and the host never looks inside, so a handle may be NULL. */
typedef struct tsb_backend tsb_backend;
typedef struct tsb_device tsb_device;
typedef struct tsb_buffer tsb_buffer;
typedef struct tsb_stream tsb_stream;
typedef struct tsb_plan tsb_plan;

/* How a call ended. A status that the receiver does not know counts as TSB_INTERNAL. */
typedef int32_t tsb_status;
enum {
    TSB_OK = 0,
    TSB_INVALID = 1,       /* The request makes no sense, as an index out of range. */
    TSB_UNSUPPORTED = 2,   /* It makes sense, but this build or device cannot serve it. */
    TSB_MALFORMED = 3,     /* A file or message is damaged. */
    TSB_OUT_OF_MEMORY = 4, /* The device stays usable. */
    TSB_DEVICE_LOST = 5,   /* The device is gone, and with it the contents of its buffers. */
    TSB_INTERRUPTED = 6,   /* The interrupt asked for the run to stop. */
    TSB_IO = 7,            /* The operating system refused. */
    TSB_INTERNAL = 8       /* A fault in the back end. */
};

/* ---- What the plug-in fills ---- */

typedef struct tsb_backend_info {
    size_t size;
    tsb_backend *backend;
    const char *name; /* For people, such as "cpu". */
    uint8_t guid[16]; /* The same in every release and build, in the order that its UUID form prints. */
    uint64_t score;   /* Among equal GUIDs the highest wins, up to UINT32_MAX. Zero: it cannot run on this machine. */
} tsb_backend_info;

/* Later kinds are preferred when the user names no device. An unknown kind counts as TSB_DEVICE_SOFTWARE. */
enum { TSB_DEVICE_SOFTWARE = 0, TSB_DEVICE_CPU = 1, TSB_DEVICE_INTEGRATED_GPU = 2, TSB_DEVICE_GPU = 3 };

typedef struct tsb_device_info {
    size_t size;
    tsb_device *device;
    const char *name;                /* What selects it, such as "cuda0". */
    const char *description;         /* For people. May be NULL. */
    uint32_t kind;                   /* A TSB_DEVICE_ constant. */
    const char *const *capabilities; /* Names and values by turns, then NULL: {"isa", "avx2", NULL}. May be NULL. */
} tsb_device_info;

/* One kernel launch of a plan. */
typedef struct tsb_step_info {
    size_t size;
    const char *label;    /* The ops that it fuses, with the sizes that matter. */
    uint64_t bytes;       /* Of weights and activations that it must read and write. */
    uint64_t integer_ops; /* Multiplications and additions in products with quantized weights. */
    uint64_t float_ops;   /* The same, with float weights. */
    /* The instructions that it stands for, as ascending indices into the program. May be NULL. */
    const size_t *instructions;
    size_t instruction_count;
} tsb_step_info;

/* The most that a stream's hardware can do, measured. */
typedef struct tsb_limits {
    size_t size;
    double bytes_per_second;
    double integer_ops_per_second;
    double float_ops_per_second;
} tsb_limits;

/* ---- What the host fills ---- */

enum { TSB_LOG_ERROR = 1, TSB_LOG_WARN = 2, TSB_LOG_INFO = 3, TSB_LOG_DEBUG = 4, TSB_LOG_TRACE = 5 };

/* Valid for ever, on any thread. A plug-in prints nothing itself: it logs here. */
typedef struct tsb_host {
    size_t size;
    bool (*log_enabled)(uint32_t level);
    void (*log)(uint32_t level, const char *from, const char *message);
} tsb_host;

/* Takes a call's answers, copies them at once, and ignores those that were not asked for. It serves one call, and one
 * thread at a time. */
typedef struct tsb_reply tsb_reply;
struct tsb_reply {
    size_t size;
    void (*error)(tsb_reply *reply, const char *message); /* Why the call is about to fail. */
    void (*backend)(tsb_reply *reply, const tsb_backend_info *info);
    void (*device)(tsb_reply *reply, const tsb_device_info *info);
    void (*step)(tsb_reply *reply, const tsb_step_info *info);
    void (*plan_memory)(tsb_reply *reply, size_t bytes); /* What a run needs beside its bindings. */
    void (*step_time)(tsb_reply *reply, uint64_t start_ns, uint64_t duration_ns); /* From the start of the run. */
    void (*limits)(tsb_reply *reply, const tsb_limits *limits);
};

typedef struct tsb_stream_options {
    size_t size;
    size_t threads;   /* On the host, the caller's included. Zero: as many as affinity and quotas allow. */
    uint32_t fuse;    /* Nonzero if instructions may be fused. */
    uint32_t profile; /* Nonzero if step_times will be asked for. */
} tsb_stream_options;

/* A tensor with no gaps, whose bytes are fetched piece by piece, so that no whole second copy is ever needed. */
typedef struct tsb_weight {
    size_t size;
    uint32_t type;       /* A TSB_TYPE_ constant. */
    uint32_t rank;       /* At most TSB_MAX_RANK. */
    const size_t *shape; /* Outermost first. */
    size_t bytes;
    void *context;
    /* May be called from several threads at once. If it fails, return its status: the host has the message. */
    tsb_status (*read)(void *context, size_t offset, void *into, size_t bytes);
} tsb_weight;

/* Says whether to give up the run in progress. Call it only on the thread that called run. */
typedef bool (*tsb_interrupt)(void *context);

/* ---- The plug-in's functions ---- */

/* The address of a function of any type. */
typedef void (*tsb_function)(void);

typedef struct tsb_table {
    size_t size;
    uint32_t abi_version; /* TSB_ABI_VERSION. These two fields are the same in every version. */

    /* Required. */

    /* Makes a back end, and gives it to reply->backend. It may be called again, and the back ends are independent.
     * It must work on any machine, and should be quick: where the back end cannot run, give a score of zero. */
    tsb_status (*open)(const tsb_host *host, tsb_reply *reply);
    /* Gives each device to reply->device, or fails with the reason why the back end cannot run here. It is called
     * when the score is zero too, and may be called again. */
    tsb_status (*devices)(tsb_backend *backend, tsb_reply *reply);
    /* Succeeds if the device runs the program's one instruction, whatever the kinds and sizes of its storages.
     * Otherwise it fails with TSB_UNSUPPORTED and the reason, as it must for a tag or type that it does not know. */
    tsb_status (*supports)(tsb_device *device, const uint8_t *program, size_t bytes, tsb_reply *reply);
    /* A buffer of zeros, which every stream sees once it returns. `bytes` may be anything, zero too. */
    tsb_status (*allocate)(tsb_device *device, size_t bytes, tsb_buffer **buffer, tsb_reply *reply);
    /* Both see the standard layout, however the device keeps the bytes. The range is in the buffer, and not empty.
     * Both are done with the caller's bytes when they return. Every later read and run sees what was written. */
    tsb_status (*write)(tsb_buffer *buffer, size_t offset, const void *from, size_t bytes, tsb_reply *reply);
    tsb_status (*read)(tsb_buffer *buffer, size_t offset, void *into, size_t bytes, tsb_reply *reply);
    void (*free_buffer)(tsb_buffer *buffer);
    tsb_status (*open_stream)(tsb_device *device, const tsb_stream_options *options, tsb_stream **stream,
                              tsb_reply *reply);
    /* Makes a plan, reserves the memory that running it needs, and describes it to reply->step and
     * reply->plan_memory. The program may hold instructions that `supports` would refuse. Work may be in
     * flight, so working memory that it replaces must outlive that work. */
    tsb_status (*compile)(tsb_stream *stream, const uint8_t *program, size_t bytes, tsb_plan **plan, tsb_reply *reply);
    /* Starts a plan of this stream. The program's i-th external storage lies in buffers[i] at offsets[i]. The host
     * has checked that there is one for each, of this device, large enough and at a multiple of TSB_ALIGNMENT, and
     * that none which the program writes overlaps another. Indices in tensors are data: the plug-in checks them. */
    tsb_status (*run)(tsb_stream *stream, tsb_plan *plan, tsb_buffer *const *buffers, const size_t *offsets,
                      size_t count, tsb_reply *reply);
    void (*free_plan)(tsb_plan *plan);

    /* Optional: each may be NULL, or lie past `size`. */

    void (*close)(tsb_backend *backend);
    void (*close_device)(tsb_device *device);
    void (*close_stream)(tsb_stream *stream);
    /* An extra function that only this back end has, or NULL. Its callers check the GUID first. */
    tsb_function (*function)(tsb_backend *backend, const char *name);
    /* The bytes that could be allocated now, and all that this process may use. False if the device cannot tell. */
    bool (*memory)(tsb_device *device, uint64_t *free_bytes, uint64_t *total_bytes);
    /* Copies in a tensor that programs will read many times, which the device may pack. It fits in the buffer.
     * It is complete when it returns. Default: `write`, piece by piece. */
    tsb_status (*load_weight)(tsb_buffer *buffer, size_t offset, const tsb_weight *weight, tsb_reply *reply);
    /* Replies as `compile` would, without reserving the memory. Default: `compile`, then `free_plan`. */
    tsb_status (*estimate)(tsb_stream *stream, const uint8_t *program, size_t bytes, tsb_reply *reply);
    /* Waits for all work that was started, and reports its first failure. Even then, nothing is in flight afterwards.
     * Until it returns, the host frees no plan or buffer that it gave to `run`, and does not close the stream. If the
     * host reads or writes such a buffer sooner, the values are unspecified, but the plug-in must not crash.
     * Default: the work has ended when `run` returns. */
    tsb_status (*synchronize)(tsb_stream *stream, tsb_reply *reply);
    /* Later runs ask `interrupt` between their steps, and fail with TSB_INTERRUPTED when it says so. It may be NULL,
     * and is valid until it is replaced or the stream is closed. Default: runs cannot be stopped. */
    void (*set_interrupt)(tsb_stream *stream, tsb_interrupt interrupt, void *context);
    /* How many host threads compute. Default: 1. */
    size_t (*threads)(tsb_stream *stream);
    /* Gives each step of the last finished run to reply->step_time. Default: none. */
    void (*step_times)(tsb_stream *stream, tsb_reply *reply);
    /* Measures the hardware in about a second, for reply->limits. Default: TSB_UNSUPPORTED. */
    tsb_status (*measure_limits)(tsb_stream *stream, tsb_reply *reply);
    /* Zeros in the host's memory, aligned for any number, that `read` and `write` reach with no copy in between. The
     * host hands `*owner` to `free_host` before it closes the device. Default, unless both are given: ordinary memory. */
    tsb_status (*allocate_host)(tsb_device *device, size_t bytes, uint8_t **start, void **owner, tsb_reply *reply);
    void (*free_host)(void *owner);
} tsb_table;

#if defined(_WIN32)
#define TSB_EXPORT __declspec(dllexport)
#elif defined(__GNUC__)
#define TSB_EXPORT __attribute__((visibility("default")))
#else
#define TSB_EXPORT
#endif

/* Gives a table that is valid for ever. The argument lets one library serve hosts of several versions: a plug-in
 * that has one table ignores it. */
TSB_EXPORT const tsb_table *tensorite_backend_entry(uint32_t host_abi_version);

/* ---- Programs ----
 *
 *     program      "TPRG", TSB_PROGRAM_VERSION, count, storage.., count, instruction..
 *     storage      kind, bytes
 *     instruction  op, its parameters, count, input view.., output view
 *     view         storage, offset, type, rank, length.., stride..
 *
 * Floats are four little-endian bytes. All other numbers are unsigned LEB128 (seven bits to a byte, lowest first, with
 * the top bit set if more follow), and fit a size_t. Axes are outermost first. Offsets and strides count bytes, and
 * the value at index i lies at offset + sum(i[axis] * stride[axis]) in the view's storage. In a quantized view the
 * innermost stride is that of whole blocks.
 *
 * A program means running its instructions in order. The host has checked each one: shapes and types fit the op,
 * views lie in their storages and are aligned to their elements (blocks to 2 bytes), and an output overlaps an input
 * only as the very same view, in copy, unary, binary, rms_norm, softmax, rope, set_rows and a recurrence's states.
 * Lengths may be zero.
 *
 * Tags and types are added without a new version, and never reused. The rustdoc of tensorite_base::Op defines each op.
 */

enum { TSB_PROGRAM_VERSION = 1, TSB_MAX_RANK = 8, TSB_ALIGNMENT = 16 };

/* An external storage is bound to a buffer for each run. The plug-in places a temporary, or fuses it away. */
enum { TSB_STORAGE_EXTERNAL = 0, TSB_STORAGE_TEMPORARY = 1 };

/* Each op with its parameters, and after the semicolon its inputs. */
enum {
    TSB_OP_COPY = 0,          /* ; x */
    TSB_OP_UNARY = 1,         /* TSB_UNARY_ and its parameters; x */
    TSB_OP_BINARY = 2,        /* TSB_BINARY_; a, b */
    TSB_OP_REDUCE = 3,        /* TSB_REDUCE_, axis; x */
    TSB_OP_RMS_NORM = 4,      /* float eps; x */
    TSB_OP_SOFTMAX = 5,       /* ; x */
    TSB_OP_TOP_K = 6,         /* k; x */
    TSB_OP_MATMUL = 7,        /* ; x, weights */
    TSB_OP_EXPERT_MATMUL = 8, /* ; x, weights, ids */
    TSB_OP_GET_ROWS = 9,      /* ; table, ids */
    TSB_OP_SET_ROWS = 10,     /* ; values, ids, table */
    TSB_OP_ROPE = 11,         /* TSB_ROPE_, dims, float base, scale and magnitude; x, positions, maybe factors */
    TSB_OP_CUSTOM = 13,       /* a number; any inputs. It is the host's function, so a back end refuses it */
    /* float scale, TSB_MASK_, float soft cap, 1 if there are sinks, page length; q, k, v, and those of the mask, the
     * sinks and the pages that there are */
    TSB_OP_PAGED_ATTENTION = 14,
    /* TSB_RECURRENCE_ and its parameters, TSB_GIVES_; its own inputs, states, starts, from, to */
    TSB_OP_RECURRENCE = 15,
    TSB_OP_SAMPLE = 16 /* ; logits, draws, masks. If a back end refuses it, the host samples */
};

enum {
    TSB_UNARY_NEG = 0,
    TSB_UNARY_ABS = 1,
    TSB_UNARY_SQRT = 2,
    TSB_UNARY_EXP = 3,
    TSB_UNARY_LOG = 4,
    TSB_UNARY_TANH = 5,
    TSB_UNARY_SIGMOID = 6,
    TSB_UNARY_RELU = 7,
    TSB_UNARY_SILU = 8,
    TSB_UNARY_GELU = 9,
    TSB_UNARY_AFFINE = 10, /* float scale, float bias */
    TSB_UNARY_CLAMP = 11,  /* float min, float max */
    TSB_UNARY_GELU_ERF = 12,
    TSB_UNARY_SIN = 13,
    TSB_UNARY_COS = 14,
    TSB_UNARY_FLOOR = 15,
    TSB_UNARY_SIGN = 16,
    TSB_UNARY_EXPM1 = 17,
    TSB_UNARY_LOG1P = 18,
    TSB_UNARY_SOFTPLUS = 19
};

enum {
    TSB_BINARY_ADD = 0,
    TSB_BINARY_SUB = 1,
    TSB_BINARY_MUL = 2,
    TSB_BINARY_DIV = 3,
    TSB_BINARY_MAXIMUM = 4,
    TSB_BINARY_MINIMUM = 5,
    TSB_BINARY_LESS = 6,
    TSB_BINARY_EQUAL = 7,
    TSB_BINARY_KEEP = 8
};

enum { TSB_REDUCE_SUM = 0, TSB_REDUCE_MAX = 1 };
enum { TSB_ROPE_INTERLEAVED = 0, TSB_ROPE_HALVES = 1, TSB_ROPE_SECTIONED = 2 };
enum { TSB_MASK_NONE = 0, TSB_MASK_ADDITIVE = 1, TSB_MASK_CAUSAL = 2, TSB_MASK_RANGES = 3 };

enum {
    TSB_RECURRENCE_LINEAR = 0,     /* float scale; queries, keys, log decays, values, rates */
    TSB_RECURRENCE_DELTA = 1,      /* the same */
    TSB_RECURRENCE_CONVOLUTION = 2 /* ; x, weights */
};

enum { TSB_GIVES_RESULTS = 0, TSB_GIVES_STATES = 1 };

/* The numbers and the block layouts are GGUF's. */
enum {
    TSB_TYPE_F32 = 0,
    TSB_TYPE_F16 = 1,
    TSB_TYPE_Q4_0 = 2,
    TSB_TYPE_Q4_1 = 3,
    TSB_TYPE_Q5_0 = 6,
    TSB_TYPE_Q5_1 = 7,
    TSB_TYPE_Q8_0 = 8,
    TSB_TYPE_Q2_K = 10,
    TSB_TYPE_Q3_K = 11,
    TSB_TYPE_Q4_K = 12,
    TSB_TYPE_Q5_K = 13,
    TSB_TYPE_Q6_K = 14,
    TSB_TYPE_IQ2_XXS = 16,
    TSB_TYPE_IQ2_XS = 17,
    TSB_TYPE_IQ3_XXS = 18,
    TSB_TYPE_IQ1_S = 19,
    TSB_TYPE_IQ4_NL = 20,
    TSB_TYPE_IQ3_S = 21,
    TSB_TYPE_IQ2_S = 22,
    TSB_TYPE_IQ4_XS = 23,
    TSB_TYPE_I32 = 26,
    TSB_TYPE_I64 = 27,
    TSB_TYPE_IQ1_M = 29,
    TSB_TYPE_BF16 = 30,
    TSB_TYPE_TQ1_0 = 34,
    TSB_TYPE_TQ2_0 = 35,
    TSB_TYPE_MXFP4 = 39,
    TSB_TYPE_NVFP4 = 40,
    TSB_TYPE_Q1_0 = 41,
    TSB_TYPE_Q2_0 = 42,
    TSB_TYPE_F8_E4M3 = 43
};

#ifdef __cplusplus
}
#endif

#endif
