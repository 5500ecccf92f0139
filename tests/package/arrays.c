/* Lazy arrays, through the ops that graphs have. */

#include "checks.h"

static tensorite_status sum_of_squares(void *user, tensorite_value *const *arguments, tensorite_value **result) {
    tensorite_value *squares;
    tensorite_status status = tensorite_unary(TENSORITE_SQR, arguments[0], &squares);
    if (status) return status;
    status = tensorite_reduce(TENSORITE_SUM, squares, user ? 9 : 0, result);
    tensorite_array_free(squares);
    return status;
}

int main(void) {
    const float numbers[] = {1, 2, 3, 4}, row[] = {7, 8};
    const int32_t ids[] = {1, 2};
    float found[4] = {0};
    char *text;
    tensorite_registry *registry;
    tensorite_device *device;
    tensorite_evaluator *evaluator;
    tensorite_graph *graph;
    tensorite_type type;
    tensorite_value *x, *y, *rows, *id, *beyond, *vector, *gradient, *input, *unused;
    OK(tensorite_registry_new(TENSORITE_REGISTRY_BUILT_IN, &registry));
    OK(tensorite_registry_best_device(registry, &device));
    OK(tensorite_evaluator_new(&device, 1, NULL, &evaluator));
    OK(tensorite_array_new(evaluator, TYPE(F32, 2, 2), numbers, sizeof numbers, &x));
    OK(tensorite_array_new(evaluator, TYPE(F32, 1, 2), row, sizeof row, &rows));
    OK(tensorite_array_new(evaluator, TYPE(F32, 2), row, sizeof row, &vector));
    OK(tensorite_array_new(evaluator, TYPE(I32, 1), ids, sizeof *ids, &id));
    OK(tensorite_array_new(evaluator, TYPE(I32, 1), ids + 1, sizeof *ids, &beyond));
    tensorite_evaluator_free(evaluator);
    tensorite_device_free(device);
    tensorite_registry_free(registry);

    OK(tensorite_linear(x, x, &y));
    OK(tensorite_value_type(y, &type));
    OK(tensorite_array_text(y, &text));
    CHECK(type.rank == 2 && !strcmp(text, "[[ 5.0, 11.0],\n [11.0, 25.0]]"));
    tensorite_free(text);
    tensorite_array_free(y);

    OK(tensorite_get_rows(x, beyond, &y));
    FAILS(tensorite_array_read(y, found, sizeof row), INVALID, "get_rows");
    tensorite_array_free(y);
    FAILS(tensorite_matmul(x, rows, &unused), INVALID, "matmul: inner sizes differ");

    OK(tensorite_graph_new(&graph));
    OK(tensorite_graph_input(graph, "x", TYPE(F32, 2, 2), &input));
    FAILS(tensorite_linear(x, input, &unused), INVALID, "is a graph's value");
    FAILS(tensorite_graph_output(graph, "y", x), INVALID, "is a lazy array");
    tensorite_graph_free(graph);

    OK(tensorite_with_rows(x, rows, id, &y));
    tensorite_array_free(x);
    OK(tensorite_array_evaluate(&y, 1));
    OK(tensorite_array_read(y, found, sizeof found));
    CHECK(found[0] == 1 && found[1] == 2 && found[2] == 7 && found[3] == 8);
    tensorite_array_free(y);

    FAILS(tensorite_array_grad(sum_of_squares, found, &vector, 1, &y, &gradient), INVALID, "the function has failed");
    OK(tensorite_array_grad(sum_of_squares, NULL, &vector, 1, &y, &gradient));
    OK(tensorite_array_read(y, found, sizeof *found));
    OK(tensorite_array_read(gradient, found + 1, sizeof row));
    CHECK(found[0] == 113 && found[1] == 14 && found[2] == 16);
    tensorite_value *all[] = {y, rows, id, beyond, vector, gradient, NULL};
    for (size_t index = 0; index < COUNT(all); index++) tensorite_array_free(all[index]);
    return 0;
}
