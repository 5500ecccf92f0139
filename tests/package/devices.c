/* Lists the devices, and what was passed over. */

#include <stdio.h>
#include <stdlib.h>
#include <tensorite.h>

static void check(tensorite_status status) {
    if (status != TENSORITE_SUCCESS) {
        fprintf(stderr, "%s\n", tensorite_last_error());
        exit(1);
    }
}

int main(void) {
    tensorite_registry *registry;
    size_t count;
    check(tensorite_registry_new(TENSORITE_REGISTRY_DEFAULT, &registry));

    check(tensorite_registry_device_count(registry, &count));
    for (size_t i = 0; i < count; i++) {
        tensorite_device *device;
        const char *name, *origin;
        check(tensorite_registry_device(registry, i, &device));
        check(tensorite_device_name(device, &name));
        check(tensorite_device_origin(device, &origin));
        printf("%s (%s)\n", name, origin);
        tensorite_device_free(device);
    }

    check(tensorite_registry_skipped_count(registry, &count));
    for (size_t i = 0; i < count; i++) {
        const char *path, *reason;
        check(tensorite_registry_skipped(registry, i, &path, &reason));
        printf("%s: %s\n", path, reason);
    }
    tensorite_registry_free(registry);
    return 0;
}
