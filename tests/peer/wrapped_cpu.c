// ggml's CPU back end as a library that is built for loading, with the habits of others. Macros choose:
//
//     SCORE=N      its score; with 0, it must not be started
//     VERSION="V"  the version that its ggml claims; it must not be started either
//     REARRANGES   it keeps q4_0 weights in a layout of its own, in memory that is not the host's
#include "ggml-backend-impl.h"
#include "ggml-cpu.h"

#include <stdlib.h>

#ifdef VERSION
const char *ggml_version(void) { return VERSION; }
#endif

int ggml_backend_score(void) { return SCORE; }

#ifdef REARRANGES
static ggml_backend_buffer_t (*plain_allocate)(ggml_backend_buffer_type_t, size_t);

static void set(ggml_backend_buffer_t buffer, struct ggml_tensor *tensor, const void *data, size_t at, size_t size) {
    (void)buffer;
    for (size_t i = 0; i < size; i++) {
        ((char *)tensor->data)[at + i] = ((const char *)data)[tensor->type == GGML_TYPE_Q4_0 ? size - 1 - i : i];
    }
}

static ggml_backend_buffer_t allocate(ggml_backend_buffer_type_t type, size_t size) {
    ggml_backend_buffer_t buffer = plain_allocate(type, size);
    if (buffer) buffer->iface.set_tensor = set;
    return buffer;
}
#endif

ggml_backend_reg_t ggml_backend_init(void) {
#if SCORE == 0 || defined(VERSION)
    abort();
#endif
#ifdef REARRANGES
    ggml_backend_buffer_type_t type = ggml_backend_cpu_buffer_type();
    plain_allocate = type->iface.alloc_buffer;
    type->iface.alloc_buffer = allocate;
    type->iface.is_host = NULL;
#endif
    return ggml_backend_cpu_reg();
}
