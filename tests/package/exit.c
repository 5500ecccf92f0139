/* Opens a device, a buffer and a stream of four threads in the plug-in that the argument names, and exits. */

#include <assert.h>
#include <dlfcn.h>
#include <stdio.h>
#include <tensorite_backend.h>

static tsb_backend *backend;
static tsb_device *device;

static void take_backend(tsb_reply *reply, const tsb_backend_info *info) { (void)reply, backend = info->backend; }
static void take_device(tsb_reply *reply, const tsb_device_info *info) { (void)reply, device = info->device; }
static void take_error(tsb_reply *reply, const char *message) { (void)reply, fputs(message, stderr); }
static bool log_enabled(uint32_t level) { return (void)level, false; }
static void log_nothing(uint32_t level, const char *from, const char *text) { (void)level, (void)from, (void)text; }

int main(int argc, char **argv) {
    static const tsb_host host = {sizeof host, log_enabled, log_nothing};
    tsb_reply reply = {.size = sizeof reply, .error = take_error, .backend = take_backend, .device = take_device};
    tsb_stream_options options = {.size = sizeof options, .threads = 4};
    const tsb_table *(*entry)(uint32_t), *table;
    tsb_buffer *buffer;
    tsb_stream *stream;

    assert(argc == 2);
    *(void **)&entry = dlsym(dlopen(argv[1], RTLD_NOW), "tensorite_backend_entry");
    table = entry(TSB_ABI_VERSION);
    assert(table->open(&host, &reply) == TSB_OK && table->devices(backend, &reply) == TSB_OK);
    assert(table->allocate(device, 1 << 20, &buffer, &reply) == TSB_OK);
    assert(table->open_stream(device, &options, &stream, &reply) == TSB_OK);
    printf("%zu\n", table->threads(stream));
    return 0;
}
