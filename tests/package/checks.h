/* Assertions on a call of the C API. test_library.py also repeats each OK call with every pointer null in turn. */

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tensorite.h>

#define CHECK(holds) \
    ((holds) ? (void)0 \
             : (fprintf(stderr, "%s:%d: %s\nlast error: %s\n", __FILE__, __LINE__, #holds, tensorite_last_error()), \
                abort()))
#define OK(call) CHECK((call) == TENSORITE_SUCCESS)
#define FAILS(call, status, words) CHECK((call) == TENSORITE_ERROR_##status && strstr(tensorite_last_error(), words))
#define NULL_IS_NAMED(call, name) FAILS(call, INVALID, "`" name "` is null")
#define COUNT(array) (sizeof(array) / sizeof *(array))
#define TYPE(dtype, ...) (&(tensorite_type){TENSORITE_##dtype, COUNT(((size_t[]){__VA_ARGS__})), {__VA_ARGS__}})
