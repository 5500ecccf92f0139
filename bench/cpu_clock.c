/* Preloaded by compare.py --cpu-time: a program's clocks then count only the time for which it runs. */
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int clock_gettime(clockid_t clock, struct timespec *time) {
    (void)clock;
    return syscall(SYS_clock_gettime, CLOCK_PROCESS_CPUTIME_ID, time);
}
