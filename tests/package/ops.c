/* Computes every op, and prints a line for each: its name, its shape, a colon and its values. See numpy_ops.py. */

#include "checks.h"

static tensorite_device *device;
static tensorite_session *session;
static tensorite_graph *graph;
static tensorite_value *y;
static const char *names[128];
static size_t name_count;
static const char *slot_names[] = {"linear slots", "delta slots", "tails"};

/* A constant whose values are (i * step % 23 - 11) / 4. */
static tensorite_value *wave(const tensorite_type *type, int step) {
    float values[128];
    tensorite_value *value;
    size_t bytes;
    OK(tensorite_type_bytes(type, &bytes));
    for (size_t i = 0; i < bytes / 4; i++) values[i] = ((int)i * step % 23 - 11) / 4.0f;
    OK(tensorite_graph_constant(graph, type, values, bytes, &value));
    return value;
}

static tensorite_value *ids(const tensorite_type *type, const int32_t *values, size_t count) {
    tensorite_value *value;
    OK(tensorite_graph_constant(graph, type, values, count * 4, &value));
    return value;
}

/* Makes `y` an output. */
static void show(const char *name) {
    OK(tensorite_cast(y, TENSORITE_F32, &y));
    OK(tensorite_graph_output(graph, name, y));
    names[name_count++] = name;
}

#define NAMED(op) {TENSORITE_##op, #op}
#define EACH(...) \
    for (const struct named *op = (struct named[]){__VA_ARGS__, {0, NULL}}; op->name; show(op->name), op++)
struct named {
    int32_t id;
    const char *name;
};

static void elementwise(tensorite_value *x, tensorite_value *row) {
    EACH(NAMED(NEG), NAMED(ABS), NAMED(SIGN), NAMED(STEP), NAMED(SQR), NAMED(SQRT), NAMED(EXP), NAMED(EXPM1),
         NAMED(LOG), NAMED(LOG1P), NAMED(SIN), NAMED(COS), NAMED(FLOOR), NAMED(CEIL), NAMED(TRUNC), NAMED(ROUND),
         NAMED(TANH), NAMED(SIGMOID), NAMED(HARD_SIGMOID), NAMED(RELU), NAMED(ELU), NAMED(SILU), NAMED(HARD_SWISH),
         NAMED(SOFTPLUS), NAMED(GELU), NAMED(GELU_ERF), NAMED(GELU_QUICK), NAMED(SOFTMAX), NAMED(LOG_SOFTMAX),
         NAMED(ARGMAX))
        OK(tensorite_unary(op->id, x, &y));
    EACH(NAMED(ADD), NAMED(SUB), NAMED(MUL), NAMED(DIV), NAMED(MAXIMUM), NAMED(MINIMUM), NAMED(LESS), NAMED(GREATER),
         NAMED(EQUAL))
        OK(tensorite_binary(op->id, x, row, &y));
    OK(tensorite_select(y, x, wave(TYPE(F32, 1), 1), &y));
    show("select");
    OK(tensorite_affine(x, 2, 3, &y));
    show("affine");
    OK(tensorite_clamp(x, -1, 2, &y));
    show("clamp");
    OK(tensorite_leaky_relu(x, 0.25f, &y));
    show("leaky_relu");
    OK(tensorite_cast(x, TENSORITE_I32, &y));
    show("cast");
}

static void rows(tensorite_value *x) {
    EACH(NAMED(SUM), NAMED(MEAN), NAMED(MAX), NAMED(MIN), NAMED(CUMSUM)) OK(tensorite_reduce(op->id, x, 0, &y));
    EACH(NAMED(LAYER_NORM), NAMED(RMS_NORM), NAMED(L2_NORM)) OK(tensorite_norm(op->id, x, 1e-9f, &y));
    OK(tensorite_top_k(x, 2, &y));
    show("top_k");
    OK(tensorite_argsort(x, false, &y));
    show("argsort");
    OK(tensorite_matmul(x, wave(TYPE(F32, 4, 2), 5), &y));
    show("matmul");
    OK(tensorite_linear(x, wave(TYPE(F32, 2, 4), 5), &y));
    show("linear");
    OK(tensorite_get_rows(x, ids(TYPE(I32, 2), (int32_t[]){2, 0}, 2), &y));
    show("get_rows");
    OK(tensorite_reshape(x, (size_t[]){3, 1, 4}, 3, &y));
    OK(tensorite_expert_matmul(y, wave(TYPE(F32, 2, 5, 4), 5), ids(TYPE(I32, 3, 1), (int32_t[]){1, 0, 1}, 3), &y));
    show("expert_matmul");
}

static void layouts(tensorite_value *x, tensorite_value *row) {
    OK(tensorite_broadcast(row, (size_t[]){2, 4}, 2, &y));
    OK(tensorite_concat((tensorite_value *[]){x, y}, 2, 0, &y));
    show("concat");
    OK(tensorite_permute(x, (size_t[]){1, 0}, 2, &y));
    show("permute");
    OK(tensorite_slice(x, 1, 1, 4, 2, &y));
    show("slice");
    OK(tensorite_flip(x, 1, &y));
    show("flip");
    OK(tensorite_roll(x, 1, -1, &y));
    show("roll");
    EACH(NAMED(PAD_VALUE), NAMED(PAD_REFLECT), NAMED(PAD_CIRCULAR), NAMED(PAD_EDGE))
        OK(tensorite_pad(x, 1, 2, 1, op->id, 9, &y));
    EACH(NAMED(RESIZE_NEAREST), NAMED(RESIZE_LINEAR), NAMED(RESIZE_LINEAR_ALIGNED), NAMED(RESIZE_LINEAR_ANTIALIASED),
         NAMED(RESIZE_CUBIC), NAMED(RESIZE_CUBIC_ALIGNED))
        OK(tensorite_resize(x, 1, 3, op->id, &y));
    EACH(NAMED(TRIL), NAMED(TRIU)) OK(tensorite_triangle(op->id, x, 1, &y));
    OK(tensorite_take(x, 1, ids(TYPE(I32, 2), (int32_t[]){3, 1}, 2), &y));
    show("take");
}

static void windows(void) {
    tensorite_value *picture = wave(TYPE(F32, 1, 4, 5, 2), 7), *weights = wave(TYPE(F32, 2, 2, 3, 2), 5);
    tensorite_window_options window = TENSORITE_WINDOW_DEFAULTS;
    OK(tensorite_group_norm(picture, 2, 1e-9f, &y));
    show("group_norm");
    OK(tensorite_conv(TENSORITE_CONV, picture, weights, NULL, &y));
    show("plain_conv");
    window.stride[1] = 2;
    EACH(NAMED(MAX_POOL), NAMED(AVG_POOL)) OK(tensorite_pool(op->id, picture, (size_t[]){2, 3}, 2, &window, &y));
    window.padding[1] = 1, window.dilation[0] = 2;
    EACH(NAMED(CONV), NAMED(CONV_TRANSPOSE)) OK(tensorite_conv(op->id, picture, weights, &window, &y));
}

static void heads(void) {
    tensorite_value *q = wave(TYPE(F32, 2, 1, 6), 7), *k = wave(TYPE(F32, 3, 1, 6), 5);
    tensorite_value *v = wave(TYPE(F32, 3, 1, 2), 3), *positions = ids(TYPE(I32, 2), (int32_t[]){1, 2}, 2);
    tensorite_value *ranges = ids(TYPE(I32, 2, 2), (int32_t[]){0, 1, 1, 2}, 4);
    tensorite_value *pages = ids(TYPE(I32, 3), (int32_t[]){2, 0, 1}, 3);
    tensorite_rope_options rope = TENSORITE_ROPE_DEFAULTS;
    tensorite_attention_options paged = TENSORITE_ATTENTION_DEFAULTS;
    OK(tensorite_rope(q, positions, NULL, NULL, &y));
    show("rope");
    OK(tensorite_rope(q, positions, NULL, &rope, &y));
    show("default_rope");
    rope.dims = 4, rope.layout = TENSORITE_ROPE_HALVES, rope.base = 9, rope.scale = 0.5f, rope.magnitude = 2;
    OK(tensorite_rope(q, positions, wave(TYPE(F32, 2), 13), &rope, &y));
    show("other_rope");
    rope.layout = TENSORITE_ROPE_SECTIONED;
    OK(tensorite_rope(q, ranges, NULL, &rope, &y));
    show("sectioned_rope");
    OK(tensorite_rotate(q, TENSORITE_ROPE_INTERLEAVED, wave(TYPE(F32, 3), 5), &y));
    show("rotate");
    OK(tensorite_attention(q, k, v, NULL, 0.1f, &y));
    show("attention");
    OK(tensorite_attention(q, k, v, positions, 0.1f, &y));
    show("causal_attention");
    OK(tensorite_attention(q, k, v, wave(TYPE(F32, 2, 1, 3), 2), 0.1f, &y));
    show("biased_attention");
    paged.page_length = 1, paged.soft_cap = 2;
    OK(tensorite_attention_with(q, k, v, ranges, wave(TYPE(F32, 1), 1), pages, 0.1f, &paged, &y));
    show("paged_attention");
}

/* Two tokens of one sequence, which starts from the first slot and ends in the second. */
static void recur(int32_t op, const char *name, const char *state_name) {
    bool is_short = op == TENSORITE_RECURRENCE_CONVOLUTION;
    tensorite_value *zero = ids(TYPE(I32, 1), (int32_t[]){0}, 1), *one = ids(TYPE(I32, 1), (int32_t[]){1}, 1);
    tensorite_value *inputs[5];
    tensorite_state *states;
    for (int i = 0; i < 3; i++) inputs[i] = wave(TYPE(F32, 2, 3), 4 + i);
    inputs[3] = wave(TYPE(F32, 2, 2), 3), inputs[4] = wave(TYPE(F32, 2), 9);
    if (is_short) inputs[0] = inputs[3], inputs[1] = wave(TYPE(F32, 2, 4), 5);
    OK(tensorite_graph_state(graph, slot_names[op], TYPE(F32, 2, 2, 3), &states));
    OK(tensorite_state_assign(states, wave(TYPE(F32, 2, 2, 3), 2)));
    OK(tensorite_recurrence(op, states, inputs, is_short ? 2 : 5, zero, zero, one, 0.5f, &y));
    show(name);
    OK(tensorite_state_read(states, &y));
    show(state_name);
}

static void scan(const char *name, const char *state_name, tensorite_value *rates) {
    tensorite_value *first = wave(TYPE(F32, 1, 1, 2, 3), 2), *v = wave(TYPE(F32, 1, 2, 1, 2), 3), *like_keys[3], *last;
    for (int i = 0; i < 3; i++) like_keys[i] = wave(TYPE(F32, 1, 2, 1, 3), 4 + i);
    OK(tensorite_linear_attention(first, like_keys[0], like_keys[1], v, like_keys[2], rates, &y, &last));
    show(name);
    y = last;
    show(state_name);
}

static void print(const tensorite_executable *executable, const char *name) {
    tensorite_tensor *tensor;
    tensorite_type type;
    float values[256];
    size_t bytes;
    OK(tensorite_executable_output(executable, name, &tensor));
    OK(tensorite_tensor_type(tensor, &type));
    OK(tensorite_type_bytes(&type, &bytes));
    OK(tensorite_session_read(session, tensor, values, bytes));
    printf("%s", name);
    for (uint32_t axis = 0; axis < type.rank; axis++) printf(" %zu", type.shape[axis]);
    printf(":");
    for (size_t i = 0; i < bytes / 4; i++) printf(" %.9g", values[i]);
    printf("\n");
    tensorite_tensor_free(tensor);
}

int main(void) {
    tensorite_registry *registry;
    tensorite_executable *executable;
    tensorite_value *x, *row;
    OK(tensorite_registry_new(TENSORITE_REGISTRY_BUILT_IN, &registry));
    OK(tensorite_registry_best_device(registry, &device));
    OK(tensorite_session_new(&device, 1, NULL, &session));
    OK(tensorite_graph_new(&graph));
    x = wave(TYPE(F32, 3, 4), 7), row = wave(TYPE(F32, 4), 5);
    elementwise(x, row);
    rows(x);
    layouts(x, row);
    windows();
    heads();
    scan("scan", "scan_state", NULL);
    scan("delta", "delta_state", wave(TYPE(F32, 1, 2, 1, 1), 9));
    recur(TENSORITE_RECURRENCE_LINEAR, "linear_rule", "linear_rule_slots");
    recur(TENSORITE_RECURRENCE_DELTA, "delta_rule", "delta_rule_slots");
    recur(TENSORITE_RECURRENCE_CONVOLUTION, "short_conv", "short_conv_slots");
    OK(tensorite_session_compile(session, graph, &executable));
    for (int i = 0; i < 3; i++) {
        tensorite_tensor *slots;
        OK(tensorite_tensor_zeros(device, TYPE(F32, 2, 2, 3), &slots));
        OK(tensorite_executable_bind(executable, slot_names[i], slots));
        tensorite_tensor_free(slots);
    }
    OK(tensorite_session_run(session, executable));
    for (size_t i = 0; i < name_count; i++) print(executable, names[i]);
    tensorite_registry_free(registry);
    tensorite_device_free(device);
    tensorite_session_free(session);
    tensorite_graph_free(graph);
    tensorite_executable_free(executable);
    return 0;
}
