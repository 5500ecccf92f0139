/* A plug-in with one device that computes nothing, for tests of discovery. It says on standard error when it is
 * opened and when it is asked for devices.
 *
 * -DNAME=x names the device. -DGUID=n, -DSCORE=n and -DFAULT=word are optional. -DNEEDS=f makes it call f. */

#include <stdio.h>
#include <string.h>
#include <tensorite_backend.h>

#ifndef GUID
#define GUID 1
#endif
#ifndef SCORE
#define SCORE 1
#endif
#define QUOTE(word) #word
#define TEXT(macro) QUOTE(macro)

static tsb_status open_backend(const tsb_host *host, tsb_reply *reply) {
#ifdef NEEDS
    void NEEDS(void);
    NEEDS();
#endif
    fputs("opened " TEXT(NAME) "\n", stderr);
    reply->backend(reply, &(tsb_backend_info){sizeof(tsb_backend_info), NULL, "toy", {GUID}, SCORE});
    return TSB_OK;
}

static tsb_status devices(tsb_backend *backend, tsb_reply *reply) {
    fputs("started " TEXT(NAME) "\n", stderr);
#ifdef FAULT
    reply->error(reply, TEXT(FAULT));
    return TSB_UNSUPPORTED;
#else
    reply->device(reply, &(tsb_device_info){.size = sizeof(tsb_device_info), .name = TEXT(NAME)});
    return TSB_OK;
#endif
}

static int answer(void) { return 42; }

static tsb_function function(tsb_backend *backend, const char *name) {
    return strcmp(name, "answer") == 0 ? (tsb_function)answer : NULL;
}

static tsb_status supports(tsb_device *d, const uint8_t *p, size_t n, tsb_reply *r) { return TSB_UNSUPPORTED; }
static tsb_status allocate(tsb_device *d, size_t n, tsb_buffer **b, tsb_reply *r) { return TSB_OUT_OF_MEMORY; }
static tsb_status open_stream(tsb_device *d, const tsb_stream_options *o, tsb_stream **s, tsb_reply *r) {
    return TSB_UNSUPPORTED;
}

/* With no buffer and no stream, the other required functions are never called. */
static void never(void) {}
#define NEVER (void *)never

const tsb_table *tensorite_backend_entry(uint32_t host_abi_version) {
    static const tsb_table table = {
        .size = sizeof table, .abi_version = TSB_ABI_VERSION, .open = open_backend, .devices = devices,
        .function = function, .supports = supports, .allocate = allocate, .open_stream = open_stream,
        .write = NEVER, .read = NEVER, .free_buffer = NEVER, .compile = NEVER, .run = NEVER, .free_plan = NEVER,
    };
    return &table;
}
