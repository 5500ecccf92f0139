/* A whole Tensorite back end in C99: f32 copies, arithmetic and products in plain loops, with any strides.
 * docs/backends.md says how to build and check it.
 *
 * The host checks programs, ranges and bindings, and keeps conflicting calls apart, so none of that is here. */

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <tensorite_backend.h>

typedef struct {
    size_t storage, offset, rank, shape[TSB_MAX_RANK], strides[TSB_MAX_RANK];
} view;

typedef struct {
    size_t op, variant; /* The variant is a TSB_UNARY_ or TSB_BINARY_ constant. */
    view inputs[2], output;
} instruction;

typedef struct {
    bool temporary;
    size_t offset; /* A temporary's place in the working memory. */
    char *start;   /* Where it lies in this run. */
} storage;

struct tsb_plan {
    size_t storage_count, instruction_count, memory;
    storage *storages;
    instruction *instructions;
};

struct tsb_stream {
    char *memory; /* The working memory, which all its plans share. */
    size_t bytes;
};

static tsb_status fail(tsb_reply *reply, tsb_status status, const char *message) {
    reply->error(reply, message);
    return status;
}

/* calloc may answer a request for nothing with NULL, which would look like a failure. */
static void *zeros(size_t count, size_t size) { return calloc(count ? count : 1, size); }

/* ---- Reading programs ---- */

static size_t number(const uint8_t **at) {
    size_t value = 0;
    for (unsigned shift = 0;; shift += 7) {
        uint8_t byte = *(*at)++;
        value |= (size_t)(byte & 0x7f) << shift;
        if (byte < 0x80) return value;
    }
}

/* False unless the view holds f32. */
static bool read_view(const uint8_t **at, view *v) {
    v->storage = number(at);
    v->offset = number(at);
    if (number(at) != TSB_TYPE_F32) return false;
    v->rank = number(at);
    for (size_t axis = 0; axis < v->rank; axis++) v->shape[axis] = number(at);
    for (size_t axis = 0; axis < v->rank; axis++) v->strides[axis] = number(at);
    return true;
}

/* Gives the reason why we cannot run the instruction, or NULL. `supports` and `compile` share it, so they agree.
 * Reading stops at the first tag that is not ours, since we do not know what parameters follow it. */
static const char *read_instruction(const uint8_t **at, instruction *in) {
    in->op = number(at);
    if (in->op == TSB_OP_UNARY) {
        in->variant = number(at);
        if (in->variant > TSB_UNARY_EXP) return "the only functions of one value are neg, abs, sqrt and exp";
    } else if (in->op == TSB_OP_BINARY) {
        in->variant = number(at);
        if (in->variant > TSB_BINARY_DIV) return "the only functions of two values are add, sub, mul and div";
    } else if (in->op != TSB_OP_COPY && in->op != TSB_OP_MATMUL) {
        return "the example has no kernel for this op";
    }
    size_t inputs = number(at);
    for (size_t i = 0; i <= inputs; i++) {
        if (!read_view(at, i < inputs ? &in->inputs[i] : &in->output)) return "the example computes only in f32";
    }
    return NULL;
}

/* Makes and describes a plan, and reserves nothing. The caller frees it whether or not this fails. */
static tsb_status read_program(const uint8_t *at, tsb_plan **out, tsb_reply *reply) {
    tsb_plan *plan = *out = zeros(1, sizeof *plan);
    if (!plan) return fail(reply, TSB_OUT_OF_MEMORY, "out of memory");
    at += strlen("TPRG");
    if (number(&at) != TSB_PROGRAM_VERSION) return fail(reply, TSB_UNSUPPORTED, "the program's format is too new");

    size_t count = plan->storage_count = number(&at);
    if (!(plan->storages = zeros(count, sizeof(storage)))) return fail(reply, TSB_OUT_OF_MEMORY, "out of memory");
    for (size_t i = 0; i < count; i++) {
        size_t kind = number(&at), bytes = number(&at), used = plan->memory;
        if (kind > TSB_STORAGE_TEMPORARY) return fail(reply, TSB_UNSUPPORTED, "a storage is of an unknown kind");
        if (kind == TSB_STORAGE_EXTERNAL) continue;
        plan->storages[i] = (storage){.temporary = true, .offset = used};
        /* Each takes whole floats. A sum that would overflow becomes too large to reserve. */
        plan->memory = bytes / 4 < (SIZE_MAX - used) / 4 ? used + (bytes + 3) / 4 * 4 : SIZE_MAX;
    }
    reply->plan_memory(reply, plan->memory);

    count = plan->instruction_count = number(&at);
    plan->instructions = zeros(count, sizeof(instruction));
    if (!plan->instructions) return fail(reply, TSB_OUT_OF_MEMORY, "out of memory");
    for (size_t i = 0; i < count; i++) {
        const char *refusal = read_instruction(&at, &plan->instructions[i]);
        if (refusal) return fail(reply, TSB_UNSUPPORTED, refusal);
        const char *label = plan->instructions[i].op == TSB_OP_MATMUL ? "matmul" : "elementwise";
        reply->step(reply, &(tsb_step_info){.size = sizeof(tsb_step_info), .label = label});
    }
    return TSB_OK;
}

/* ---- Kernels ---- */

static float *element(const tsb_plan *plan, const view *v, const size_t *index) {
    char *at = plan->storages[v->storage].start + v->offset;
    for (size_t axis = 0; axis < v->rank; axis++) at += index[axis] * v->strides[axis];
    return (float *)at;
}

/* One value of x [.., m, k] times the transpose of w [.., n, k]. */
static float product(const tsb_plan *plan, const view *x, const view *w, const size_t *index) {
    size_t inner = x->rank - 1, in_x[TSB_MAX_RANK], in_w[TSB_MAX_RANK];
    memcpy(in_x, index, sizeof in_x);
    /* Each batch of weights serves several neighbouring batches of x. */
    for (size_t axis = 0; axis + 1 < inner; axis++) in_w[axis] = index[axis] / (x->shape[axis] / w->shape[axis]);
    in_w[inner - 1] = index[inner];
    double sum = 0;
    for (size_t k = 0; k < x->shape[inner]; k++) {
        in_x[inner] = in_w[inner] = k;
        sum += (double)*element(plan, x, in_x) * *element(plan, w, in_w);
    }
    return (float)sum;
}

static float compute(const tsb_plan *plan, const instruction *in, const size_t *index) {
    if (in->op == TSB_OP_MATMUL) return product(plan, &in->inputs[0], &in->inputs[1], index);
    float a = *element(plan, &in->inputs[0], index);
    if (in->op == TSB_OP_COPY) return a;
    if (in->op == TSB_OP_UNARY) {
        switch (in->variant) {
        case TSB_UNARY_NEG: return -a;
        case TSB_UNARY_ABS: return fabsf(a);
        case TSB_UNARY_SQRT: return sqrtf(a);
        default: return expf(a);
        }
    }
    float b = *element(plan, &in->inputs[1], index);
    switch (in->variant) {
    case TSB_BINARY_ADD: return a + b;
    case TSB_BINARY_SUB: return a - b;
    case TSB_BINARY_MUL: return a * b;
    default: return a / b;
    }
}

static void execute(const tsb_plan *plan, const instruction *in) {
    const view *out = &in->output;
    size_t count = 1, index[TSB_MAX_RANK] = {0};
    for (size_t axis = 0; axis < out->rank; axis++) count *= out->shape[axis];
    while (count--) {
        *element(plan, out, index) = compute(plan, in, index);
        /* Count on, the innermost axis first. */
        for (size_t axis = out->rank; axis-- && ++index[axis] == out->shape[axis];) index[axis] = 0;
    }
}

/* ---- The table. The back end and its device have no state, so their handles are NULL. ---- */

static tsb_status open_backend(const tsb_host *host, tsb_reply *reply) {
    /* Make your own GUID with uuidgen, and never change it. */
    const tsb_backend_info info = {
        .size = sizeof info,
        .name = "example",
        .guid = {0x3d, 0x8a, 0x61, 0xf2, 0x5c, 0x07, 0x4b, 0x9e, 0xa4, 0x13, 0xd6, 0x7b, 0x20, 0xc9, 0x8e, 0x55},
        .score = 1,
    };
    host->log(TSB_LOG_DEBUG, "example", "opened");
    reply->backend(reply, &info);
    return TSB_OK;
}

static tsb_status devices(tsb_backend *backend, tsb_reply *reply) {
    (void)backend;
    const tsb_device_info info = {
        .size = sizeof info,
        .name = "example",
        .description = "plain loops in C",
        .kind = TSB_DEVICE_SOFTWARE,
        .capabilities = (const char *const[]){"types", "f32", NULL},
    };
    reply->device(reply, &info);
    return TSB_OK;
}

/* A buffer's handle is the address of its bytes. */
static tsb_status allocate(tsb_device *device, size_t bytes, tsb_buffer **buffer, tsb_reply *reply) {
    (void)device;
    *buffer = zeros(bytes, 1);
    return *buffer ? TSB_OK : fail(reply, TSB_OUT_OF_MEMORY, "there is no memory for a buffer of this size");
}

static tsb_status write_buffer(tsb_buffer *buffer, size_t offset, const void *from, size_t bytes, tsb_reply *reply) {
    (void)reply;
    memcpy((char *)buffer + offset, from, bytes);
    return TSB_OK;
}

static tsb_status read_buffer(tsb_buffer *buffer, size_t offset, void *into, size_t bytes, tsb_reply *reply) {
    (void)reply;
    memcpy(into, (char *)buffer + offset, bytes);
    return TSB_OK;
}

static void free_buffer(tsb_buffer *buffer) { free(buffer); }

static tsb_status open_stream(tsb_device *device, const tsb_stream_options *options, tsb_stream **stream,
                              tsb_reply *reply) {
    (void)device, (void)options;
    return (*stream = zeros(1, sizeof **stream)) ? TSB_OK : fail(reply, TSB_OUT_OF_MEMORY, "out of memory");
}

static void close_stream(tsb_stream *stream) {
    free(stream->memory);
    free(stream);
}

static void free_plan(tsb_plan *plan) {
    if (!plan) return;
    free(plan->storages);
    free(plan->instructions);
    free(plan);
}

static tsb_status compile(tsb_stream *stream, const uint8_t *program, size_t bytes, tsb_plan **plan, tsb_reply *reply) {
    (void)bytes;
    tsb_status status = read_program(program, plan, reply);
    if (status == TSB_OK && (!stream->memory || stream->bytes < (*plan)->memory)) {
        /* Our runs end before they return, so no work uses the old memory. After a failure it still serves. */
        tsb_stream larger = {zeros((*plan)->memory, 1), (*plan)->memory};
        if (larger.memory) {
            free(stream->memory);
            *stream = larger;
        } else {
            status = fail(reply, TSB_OUT_OF_MEMORY, "no memory for the temporaries");
        }
    }
    if (status != TSB_OK) free_plan(*plan);
    return status;
}

static tsb_status estimate(tsb_stream *stream, const uint8_t *program, size_t bytes, tsb_reply *reply) {
    (void)stream, (void)bytes;
    tsb_plan *plan;
    tsb_status status = read_program(program, &plan, reply);
    free_plan(plan);
    return status;
}

static tsb_status supports(tsb_device *device, const uint8_t *program, size_t bytes, tsb_reply *reply) {
    (void)device;
    return estimate(NULL, program, bytes, reply);
}

static tsb_status run(tsb_stream *stream, tsb_plan *plan, tsb_buffer *const *buffers, const size_t *offsets,
                      size_t count, tsb_reply *reply) {
    (void)count, (void)reply;
    for (storage *s = plan->storages; s < plan->storages + plan->storage_count; s++) {
        s->start = s->temporary ? stream->memory + s->offset : (char *)*buffers++ + *offsets++;
    }
    for (size_t i = 0; i < plan->instruction_count; i++) execute(plan, &plan->instructions[i]);
    return TSB_OK;
}

/* An extra function. A caller checks our GUID, asks for it by name, and casts it back to this type. */
static const char *example_ops(void) { return "copy neg abs sqrt exp add sub mul div matmul"; }

static tsb_function function(tsb_backend *backend, const char *name) {
    (void)backend;
    return strcmp(name, "example_ops") == 0 ? (tsb_function)example_ops : NULL;
}

const tsb_table *tensorite_backend_entry(uint32_t host_abi_version) {
    (void)host_abi_version;
    static const tsb_table table = {
        .size = sizeof table, .abi_version = TSB_ABI_VERSION,
        .open = open_backend, .devices = devices, .supports = supports, .function = function,
        .allocate = allocate, .write = write_buffer, .read = read_buffer, .free_buffer = free_buffer,
        .open_stream = open_stream, .close_stream = close_stream,
        .estimate = estimate, .compile = compile, .run = run, .free_plan = free_plan,
    };
    return &table;
}
