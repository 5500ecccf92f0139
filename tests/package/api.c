/* Holds the C API to its header, and prints the version. The argument is the CPU plug-in, and the folder `toys` has a
 * plug-in and a text file. */

#include "checks.h"
#include <assert.h>

static const char *text, *reason;
static size_t count;
static uint64_t free_bytes, total_bytes;
static void (*function)(void);

static int has_guid(const tensorite_device *device, tensorite_guid wanted) {
    tensorite_guid guid;
    OK(tensorite_device_guid(device, &guid));
    return memcmp(&guid, &wanted, sizeof guid) == 0;
}

static void wrong_arguments(tensorite_registry *registry, tensorite_device *device) {
    tensorite_registry *no_registry = NULL;
    tensorite_device *no_device = NULL;
    tensorite_guid guid;
    NULL_IS_NAMED(tensorite_registry_new(0, NULL), "registry");
    NULL_IS_NAMED(tensorite_registry_load(NULL, "x"), "registry");
    NULL_IS_NAMED(tensorite_registry_load(registry, NULL), "file");
    NULL_IS_NAMED(tensorite_registry_load_folder(NULL, "x"), "registry");
    NULL_IS_NAMED(tensorite_registry_load_folder(registry, NULL), "folder");
    NULL_IS_NAMED(tensorite_registry_device_count(NULL, &count), "registry");
    NULL_IS_NAMED(tensorite_registry_device_count(registry, NULL), "count");
    NULL_IS_NAMED(tensorite_registry_device(NULL, 0, &no_device), "registry");
    NULL_IS_NAMED(tensorite_registry_find_device(registry, NULL, &no_device), "name");
    NULL_IS_NAMED(tensorite_registry_best_device(registry, NULL), "device");
    NULL_IS_NAMED(tensorite_registry_skipped_count(NULL, &count), "registry");
    NULL_IS_NAMED(tensorite_registry_skipped(registry, 0, &text, NULL), "reason");
    NULL_IS_NAMED(tensorite_device_name(NULL, &text), "device");
    NULL_IS_NAMED(tensorite_device_origin(device, NULL), "origin");
    NULL_IS_NAMED(tensorite_device_guid(NULL, &guid), "device");
    NULL_IS_NAMED(tensorite_device_memory(device, &free_bytes, NULL), "total_bytes");
    NULL_IS_NAMED(tensorite_device_function(device, NULL, &function), "name");
    FAILS(tensorite_registry_new(1 << 9, &no_registry), INVALID, "0x200");
    FAILS(tensorite_registry_device(registry, 7, &no_device), INVALID, "index is 7");
    FAILS(tensorite_registry_skipped(registry, SIZE_MAX, &text, &reason), INVALID, "count is 0");
    FAILS(tensorite_registry_find_device(registry, "gpu", &no_device), INVALID, "cpu, reference");
    FAILS(tensorite_registry_find_device(registry, "\xff", &no_device), INVALID, "UTF-8");
    assert(!no_registry && !no_device && !text && !free_bytes);
    tensorite_registry_free(NULL);
    tensorite_device_free(NULL);
}

static void loading(void) {
    tensorite_registry *registry;
    tensorite_device *toy;
    OK(tensorite_registry_new(0, &registry));
    FAILS(tensorite_registry_best_device(registry, &toy), UNSUPPORTED, "no back end");
    FAILS(tensorite_registry_load_folder(registry, "missing"), IO, "missing");
    FAILS(tensorite_registry_load_folder(registry, ""), IO, "");
    assert(tensorite_registry_load(registry, "toys/text.so") && strstr(tensorite_last_error(), "text.so"));

    /* Whatever is reached again is still listed once. */
    OK(tensorite_registry_load_folder(registry, "toys"));
    OK(tensorite_registry_load(registry, "toys/../toys/toy.so"));
    OK(tensorite_registry_device_count(registry, &count));
    assert(count == 1);
    OK(tensorite_registry_skipped_count(registry, &count));
    OK(tensorite_registry_skipped(registry, 0, &text, &reason));
    assert(count == 1 && strstr(text, "/toys/text.so") && *reason);

    OK(tensorite_registry_device(registry, 0, &toy));
    tensorite_registry_free(registry);
    OK(tensorite_device_backend(toy, &text));
    OK(tensorite_device_function(toy, "answer", &function));
    assert(strcmp(text, "toy") == 0 && ((int (*)(void))function)() == 42);
    FAILS(tensorite_device_function(toy, "question", &function), UNSUPPORTED, "question");
    FAILS(tensorite_device_memory(toy, &free_bytes, &total_bytes), UNSUPPORTED, "memory");
    tensorite_device_free(toy);
}

static void fail_while_exiting(void) { assert(tensorite_registry_new(0, NULL) && tensorite_last_error()); }

int main(int argc, char **argv) {
    static tensorite_registry *registry;
    static tensorite_device *built_in, *reference, *loaded;
    assert(argc == 2 && !*tensorite_last_error());
    OK(tensorite_registry_new(TENSORITE_REGISTRY_BUILT_IN, &registry));
    OK(tensorite_registry_best_device(registry, &built_in));
    OK(tensorite_registry_find_device(registry, "reference", &reference));
    OK(tensorite_device_name(reference, &reason));
    assert(strcmp(reason, "reference") == 0);
    assert(has_guid(built_in, (tensorite_guid)TENSORITE_GUID_CPU));
    assert(has_guid(reference, (tensorite_guid)TENSORITE_GUID_REFERENCE));
    wrong_arguments(registry, built_in);
    loading();

    /* The plug-in has its own copy of the library, and the same identity. */
    OK(tensorite_registry_load(registry, argv[1]));
    OK(tensorite_registry_best_device(registry, &loaded));
    OK(tensorite_device_origin(loaded, &text));
    assert(strcmp(text, argv[1]) == 0 && has_guid(loaded, (tensorite_guid)TENSORITE_GUID_CPU));
    OK(tensorite_registry_skipped(registry, 0, &text, &reason));
    assert(strcmp(text, "built in") == 0);
    OK(tensorite_device_description(loaded, &text));
    OK(tensorite_device_memory(loaded, &free_bytes, &total_bytes));
    assert(*text && 0 < free_bytes && free_bytes <= total_bytes);

    /* The program ends with its devices open. They are static, so that the sanitizer sees no leak. */
    atexit(fail_while_exiting);
    puts(tensorite_version());
    return 0;
}
