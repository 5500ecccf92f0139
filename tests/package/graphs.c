/* Tensors, states and sessions, and what is refused. `weights.gguf` has `w`: q8_0 [2, 32], all 1 and then all 2. */

#include "checks.h"
#include <math.h>

static tensorite_device *device;
static tensorite_session *session;

static void tensors(void) {
    const int64_t numbers[] = {1, -2, 3, INT64_MAX};
    unsigned char odd[1 + sizeof numbers];
    tensorite_tensor *tensor, *part;
    /* A void pointer need not be aligned. */
    memcpy(odd + 1, numbers, sizeof numbers);
    OK(tensorite_tensor_new(device, TYPE(I64, 2, 2), odd + 1, sizeof numbers, &tensor));
    OK(tensorite_tensor_first(tensor, 1, &part));
    OK(tensorite_session_write(session, part, numbers + 2, 16));
    OK(tensorite_session_read(session, tensor, odd + 1, sizeof numbers));
    CHECK(memcmp(odd + 1, numbers + 2, 16) == 0 && memcmp(odd + 17, numbers + 2, 16) == 0);
    tensorite_tensor_free(part);

    FAILS(tensorite_session_read(session, tensor, odd, 4000), INVALID, "32 bytes, not 4000");
    FAILS(tensorite_session_write(session, tensor, odd, 8), INVALID, "32 bytes, not 8");
    FAILS(tensorite_tensor_first(tensor, 3, &part), INVALID, "[2, 2]");
    FAILS(tensorite_tensor_new(device, TYPE(F32, 100), odd, 4, &part), INVALID, "400 bytes, not 4");
    FAILS(tensorite_tensor_zeros(device, TYPE(Q4_0, 33), &part), INVALID, "blocks of 32");
    FAILS(tensorite_tensor_zeros(device, &(tensorite_type){TENSORITE_F32, 9, {1}}, &part), INVALID, "9 axes");
    FAILS(tensorite_tensor_zeros(device, &(tensorite_type){99, 0, {0}}, &part), INVALID, "dtype 99");
    CHECK(tensorite_tensor_zeros(device, TYPE(F32, SIZE_MAX, 2), &part) != TENSORITE_SUCCESS);
    tensorite_tensor_free(tensor);

    OK(tensorite_tensor_weight(device, TYPE(Q4_0, 32), odd + 1, 18, &tensor));
    unsigned char block[18];
    OK(tensorite_session_read(session, tensor, block, sizeof block));
    CHECK(memcmp(block, odd + 1, sizeof block) == 0);
    OK(tensorite_session_write(session, tensor, numbers, sizeof block));
    OK(tensorite_session_read(session, tensor, block, sizeof block));
    CHECK(memcmp(block, numbers, sizeof block) == 0);
    tensorite_tensor_free(tensor);
}

/* Each run adds x · wᵀ to `total`, and stores the new total in the row of `log` that `row` names. */
static tensorite_executable *accumulator(void) {
    tensorite_graph *graph;
    tensorite_state *total, *log;
    tensorite_value *x, *w, *row, *y;
    tensorite_executable *executable;
    tensorite_type type;
    OK(tensorite_graph_new(&graph));
    OK(tensorite_graph_input(graph, "x", TYPE(F32, 1, 32), &x));
    OK(tensorite_graph_input(graph, "w", TYPE(Q8_0, 2, 32), &w));
    OK(tensorite_graph_input(graph, "row", TYPE(I32, 1), &row));
    OK(tensorite_graph_state(graph, "total", TYPE(F32, 1, 2), &total));
    OK(tensorite_graph_state(graph, "log", TYPE(F32, 2, 2), &log));
    OK(tensorite_linear(x, w, &x));
    OK(tensorite_value_type(x, &type));
    CHECK(type.dtype == TENSORITE_F32 && type.rank == 2 && type.shape[0] == 1 && type.shape[1] == 2);
    OK(tensorite_state_read(total, &y));
    OK(tensorite_binary(TENSORITE_ADD, x, y, &y));
    OK(tensorite_state_assign(total, y));
    OK(tensorite_state_set_rows(log, y, row));
    FAILS(tensorite_state_assign(log, y), INVALID, "[2, 2]");
    OK(tensorite_session_compile(session, graph, &executable));
    tensorite_graph_free(graph);
    return executable;
}

/* The executable keeps the tensor alive. */
static void give(tensorite_executable *executable, const char *name, tensorite_tensor *tensor) {
    OK(tensorite_executable_bind(executable, name, tensor));
    tensorite_tensor_free(tensor);
}

static void states(void) {
    tensorite_executable *executable = accumulator();
    tensorite_tensor *tensor, *row, *log;
    tensorite_session *other;
    tensorite_gguf *gguf;
    float ones[32], logged[4];
    for (int i = 0; i < 32; i++) ones[i] = 1;
    FAILS(tensorite_session_run(session, executable), INVALID, "\"x\"");
    OK(tensorite_gguf_open("weights.gguf", &gguf));
    OK(tensorite_gguf_load(gguf, "w", device, &tensor));
    tensorite_gguf_free(gguf);
    FAILS(tensorite_executable_bind(executable, "x", tensor), INVALID, "[1, 32]");
    FAILS(tensorite_executable_bind(executable, "absent", tensor), INVALID, "absent");
    give(executable, "w", tensor);
    OK(tensorite_tensor_new(device, TYPE(F32, 1, 32), ones, sizeof ones, &tensor));
    give(executable, "x", tensor);
    OK(tensorite_tensor_zeros(device, TYPE(F32, 1, 2), &tensor));
    give(executable, "total", tensor);
    OK(tensorite_tensor_zeros(device, TYPE(I32, 1), &row));
    OK(tensorite_tensor_zeros(device, TYPE(F32, 2, 2), &log));
    OK(tensorite_executable_bind(executable, "row", row));
    OK(tensorite_executable_bind(executable, "log", log));

    for (int32_t i = 1; i >= 0; i--) {
        OK(tensorite_session_write(session, row, &i, 4));
        OK(tensorite_session_run(session, executable));
    }
    OK(tensorite_session_synchronize(session));
    OK(tensorite_session_read(session, log, logged, sizeof logged));
    for (int i = 0; i < 4; i++) CHECK(fabs(logged[i] / (float[]){64, 128, 32, 64}[i] - 1) < 1e-3);

    OK(tensorite_session_write(session, row, &(int32_t){2}, 4));
    CHECK(tensorite_session_run(session, executable) || tensorite_session_synchronize(session));
    OK(tensorite_session_new(&device, 1, NULL, &other));
    FAILS(tensorite_session_run(other, executable), INVALID, "session");
    tensorite_session_free(other);
    tensorite_tensor_free(row);
    tensorite_tensor_free(log);
    tensorite_executable_free(executable);
}

static void wrong_shapes(void) {
    tensorite_window_options window = TENSORITE_WINDOW_DEFAULTS;
    tensorite_graph *graph, *other;
    tensorite_value *a, *b, *picture, *stranger, *y = NULL;
    OK(tensorite_graph_new(&graph));
    OK(tensorite_graph_new(&other));
    OK(tensorite_graph_input(graph, "a", TYPE(F32, 8, 64), &a));
    OK(tensorite_graph_input(graph, "b", TYPE(F32, 32, 16), &b));
    OK(tensorite_graph_input(graph, "picture", TYPE(F32, 1, 4, 4, 1), &picture));
    OK(tensorite_graph_input(other, "a", TYPE(F32, 8, 64), &stranger));

    /* A line of the library's own source would only mislead. */
    FAILS(tensorite_matmul(a, b, &y), INVALID, "[8, 64]");
    CHECK(strstr(tensorite_last_error(), "[32, 16]") && !strstr(tensorite_last_error(), ".rs"));
    FAILS(tensorite_linear(a, b, &y), INVALID, "[32, 16]");
    FAILS(tensorite_binary(TENSORITE_ADD, a, b, &y), INVALID, "[8, 64] and [32, 16]");
    FAILS(tensorite_binary(TENSORITE_ADD, a, stranger, &y), INVALID, "another graph");
    FAILS(tensorite_graph_output(graph, "y", stranger), INVALID, "another graph");
    FAILS(tensorite_graph_input(graph, "a", TYPE(F32, 1), &y), INVALID, "already has");
    FAILS(tensorite_graph_constant(graph, TYPE(F16, 1), "ab", 2, &y), UNSUPPORTED, "f16");
    FAILS(tensorite_graph_constant(graph, TYPE(F32, 9), "ab", 2, &y), INVALID, "36 bytes, not 2");
    FAILS(tensorite_unary(-1, a, &y), INVALID, "unary op -1");
    FAILS(tensorite_reduce(TENSORITE_MEAN, a, 2, &y), INVALID, "axis 2");
    FAILS(tensorite_reshape(a, (size_t[]){7}, 1, &y), INVALID, "[7]");
    FAILS(tensorite_permute(a, (size_t[]){0}, SIZE_MAX, &y), INVALID, "the limit is 8");
    FAILS(tensorite_slice(a, 0, 5, 9, 1, &y), INVALID, "5..9");
    FAILS(tensorite_slice(a, 0, 0, 8, 0, &y), INVALID, "step");
    FAILS(tensorite_concat(NULL, 0, 0, &y), INVALID, "no parts");
    FAILS(tensorite_concat((tensorite_value *[]){a, b}, 2, 0, &y), INVALID, "[32, 16]");
    NULL_IS_NAMED(tensorite_concat((tensorite_value *[]){a, NULL}, 2, 0, &y), "parts[1]");
    FAILS(tensorite_pad(a, 0, SIZE_MAX, 1, TENSORITE_PAD_EDGE, 0, &y), INVALID, "pad");
    FAILS(tensorite_conv(TENSORITE_CONV, a, b, &window, &y), INVALID, "[8, 64]");
    window.stride[1] = 0;
    FAILS(tensorite_pool(TENSORITE_MAX_POOL, picture, (size_t[]){2, 2}, 2, &window, &y), INVALID, "stride");
    CHECK(!y);
    tensorite_graph_free(graph);
    tensorite_graph_free(other);
}

int main(void) {
    tensorite_session_options options = TENSORITE_SESSION_DEFAULTS;
    tensorite_registry *registry;
    OK(tensorite_registry_new(TENSORITE_REGISTRY_BUILT_IN, &registry));
    OK(tensorite_registry_best_device(registry, &device));
    tensorite_registry_free(registry);
    FAILS(tensorite_session_new(NULL, 0, NULL, &session), INVALID, "device");
    options.threads = 2;
    OK(tensorite_session_new(&device, 1, &options, &session));
    tensors();
    states();
    wrong_shapes();
    tensorite_device_free(device);
    tensorite_session_free(session);
    return 0;
}
