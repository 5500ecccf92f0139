/* Tensorite's C API: finding back ends and their devices.
 *
 * Build with `pkg-config --cflags --libs tensorite`. To write a back end, see tensorite_backend.h instead.
 *
 * - A call that can fail returns a status, and writes its results through the last arguments only if it succeeds.
 *   A null pointer gives TENSORITE_ERROR_INVALID, except that the `_free` functions ignore one.
 * - Handles are opaque. Each is freed once, in any order. Calls that take a const handle may run on several threads
 *   at once.
 * - Text is UTF-8. A path is the system's own bytes on Unix, and UTF-8 on Windows.
 * - Later releases add functions, statuses and flags, and change none.
 */

#ifndef TENSORITE_H
#define TENSORITE_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The library's version, such as "0.1.0". */
const char *tensorite_version(void);

/* ---- Errors ---- */

/* Zero for success. Treat any other value as a failure, whether or not it is listed here. */
typedef int32_t tensorite_status;

enum {
    TENSORITE_SUCCESS = 0,
    TENSORITE_ERROR_INVALID = 1,       /* The request makes no sense: a null pointer, an index out of range. */
    TENSORITE_ERROR_UNSUPPORTED = 2,   /* It makes sense, but this build or device cannot serve it. */
    TENSORITE_ERROR_MALFORMED = 3,     /* A file is damaged, or is not what it was taken for. */
    TENSORITE_ERROR_OUT_OF_MEMORY = 4, /* The device stays usable. */
    TENSORITE_ERROR_DEVICE_LOST = 5,   /* Other devices stay usable. */
    TENSORITE_ERROR_INTERRUPTED = 6,   /* The caller asked for the work to stop. */
    TENSORITE_ERROR_IO = 7,            /* The operating system refused. */
    TENSORITE_ERROR_INTERNAL = 8       /* A fault in Tensorite or in a back end. */
};

/* The cause of this thread's latest failure, or "". It is valid until the thread's next failure. */
const char *tensorite_last_error(void);

/* ---- Registries ---- */

/* The devices of some back ends. Registries share nothing with each other. */
typedef struct tensorite_registry tensorite_registry;

/* Something that computes. It keeps its plug-in loaded, and stays usable after its registry is freed. */
typedef struct tensorite_device tensorite_device;

/* What a new registry starts with. Zero gives an empty one. */
enum {
    /* The back ends that are linked into the library. */
    TENSORITE_REGISTRY_BUILT_IN = 1,
    /* The plug-ins in TENSORITE_BACKEND_PATH, beside the library and the program, and in ../lib/tensorite. */
    TENSORITE_REGISTRY_DISCOVER = 2,
    TENSORITE_REGISTRY_DEFAULT = TENSORITE_REGISTRY_BUILT_IN | TENSORITE_REGISTRY_DISCOVER
};

tensorite_status tensorite_registry_new(uint32_t flags, tensorite_registry **registry);
void tensorite_registry_free(tensorite_registry *registry);

/* Loads one plug-in, which runs its code. It fails if the file is no plug-in or cannot run here. Giving way to a
 * better build of the same back end is no failure. */
tensorite_status tensorite_registry_load(tensorite_registry *registry, const char *file);

/* Loads every library of a folder that is kept for plug-ins. It fails only if the folder cannot be read. */
tensorite_status tensorite_registry_load_folder(tensorite_registry *registry, const char *folder);

tensorite_status tensorite_registry_device_count(const tensorite_registry *registry, size_t *count);

/* These three give a new handle, for tensorite_device_free. The best device is the first of the fastest kind, and
 * never a software one. */
tensorite_status tensorite_registry_device(const tensorite_registry *registry, size_t index, tensorite_device **device);
tensorite_status tensorite_registry_find_device(const tensorite_registry *registry, const char *name,
                                                tensorite_device **device);
tensorite_status tensorite_registry_best_device(const tensorite_registry *registry, tensorite_device **device);

/* What was passed over, and why. The strings are valid until the registry loads again or is freed. */
tensorite_status tensorite_registry_skipped_count(const tensorite_registry *registry, size_t *count);
tensorite_status tensorite_registry_skipped(const tensorite_registry *registry, size_t index, const char **path,
                                            const char **reason);

/* ---- Devices ---- */

/* A back end's identity, in the order that a UUID prints it. Compare two with memcmp. */
typedef struct tensorite_guid {
    uint8_t bytes[16];
} tensorite_guid;

/* Initializers for the GUIDs of Tensorite's own back ends. */
#define TENSORITE_GUID_CPU \
    {{0x6f, 0x1c, 0x52, 0xd8, 0x9b, 0x3e, 0x4a, 0x07, 0x8c, 0x45, 0xe2, 0xa1, 0x70, 0xd9, 0xb3, 0x6c}}
#define TENSORITE_GUID_REFERENCE \
    {{0x6f, 0x1d, 0x42, 0xc7, 0x93, 0xab, 0x4e, 0x58, 0xb2, 0x0c, 0x7a, 0x5e, 0x81, 0xd3, 0xf9, 0x64}}

void tensorite_device_free(tensorite_device *device);

/* These strings are valid until the handle is freed. The origin is the plug-in's path, or "built in". */
tensorite_status tensorite_device_name(const tensorite_device *device, const char **name);
tensorite_status tensorite_device_description(const tensorite_device *device, const char **description);
tensorite_status tensorite_device_backend(const tensorite_device *device, const char **backend);
tensorite_status tensorite_device_origin(const tensorite_device *device, const char **origin);

tensorite_status tensorite_device_guid(const tensorite_device *device, tensorite_guid *guid);

/* In bytes, at this moment. TENSORITE_ERROR_UNSUPPORTED if the device cannot tell. */
tensorite_status tensorite_device_memory(const tensorite_device *device, uint64_t *free_bytes, uint64_t *total_bytes);

/* An extra function of the device's back end, valid until the handle is freed. Check the GUID, then cast it to the
 * type that the back end documents. TENSORITE_ERROR_UNSUPPORTED if there is none of this name. */
tensorite_status tensorite_device_function(const tensorite_device *device, const char *name, void (**function)(void));

#ifdef __cplusplus
}
#endif

#endif
