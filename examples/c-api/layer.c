/* Builds one layer of a network, relu(x · wᵀ + bias), and runs it on two inputs.
 *
 *     cc layer.c -o layer $(pkg-config --cflags --libs tensorite)
 *     ./layer
 */

#include <stdio.h>
#include <stdlib.h>
#include <tensorite.h>

static const tensorite_type X = {TENSORITE_F32, 1, {3}}, W = {TENSORITE_F32, 2, {2, 3}}, BIAS = {TENSORITE_F32, 1, {2}};

static void check(tensorite_status status) {
    if (status != TENSORITE_SUCCESS) {
        fprintf(stderr, "error: %s\n", tensorite_last_error());
        exit(1);
    }
}

static tensorite_executable *compile(tensorite_session *session) {
    const float biases[] = {0.5f, -1};
    tensorite_graph *graph;
    tensorite_value *x, *w, *bias, *y;
    tensorite_executable *layer;
    check(tensorite_graph_new(&graph));
    check(tensorite_graph_input(graph, "x", &X, &x));
    check(tensorite_graph_input(graph, "w", &W, &w));
    check(tensorite_graph_constant(graph, &BIAS, biases, sizeof biases, &bias));
    check(tensorite_linear(x, w, &y));
    check(tensorite_binary(TENSORITE_ADD, y, bias, &y));
    check(tensorite_unary(TENSORITE_RELU, y, &y));
    check(tensorite_graph_output(graph, "y", y));
    check(tensorite_session_compile(session, graph, &layer));
    tensorite_graph_free(graph);
    return layer;
}

int main(void) {
    const float weights[2][3] = {{1, 0, 1}, {0, 10, 0}}, inputs[2][3] = {{1, 2, 3}, {4, -5, 6}};
    tensorite_registry *registry;
    tensorite_device *device;
    tensorite_session *session;
    tensorite_executable *layer;
    tensorite_tensor *x, *w, *y;

    check(tensorite_registry_new(TENSORITE_REGISTRY_DEFAULT, &registry));
    check(tensorite_registry_best_device(registry, &device));
    check(tensorite_session_new(&device, 1, NULL, &session));
    layer = compile(session);

    /* tensorite_gguf_load would take the weights from a file. */
    check(tensorite_tensor_weight(device, &W, weights, sizeof weights, &w));
    check(tensorite_tensor_zeros(device, &X, &x));
    check(tensorite_tensor_zeros(device, &BIAS, &y));
    check(tensorite_executable_bind(layer, "w", w));
    check(tensorite_executable_bind(layer, "x", x));
    check(tensorite_executable_bind(layer, "y", y));

    for (int i = 0; i < 2; i++) {
        float result[2];
        check(tensorite_session_write(session, x, inputs[i], sizeof inputs[i]));
        check(tensorite_session_run(session, layer));
        check(tensorite_session_read(session, y, result, sizeof result));
        printf("%g %g\n", result[0], result[1]);
    }

    tensorite_tensor_free(x);
    tensorite_tensor_free(w);
    tensorite_tensor_free(y);
    tensorite_executable_free(layer);
    tensorite_session_free(session);
    tensorite_device_free(device);
    tensorite_registry_free(registry);
    return 0;
}
