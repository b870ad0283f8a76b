// The process's one thread pool.
//
// It runs one job at a time. A caller that finds it busy runs its tasks itself, so concurrent requests never wait for
// each other. The caller takes part, and doesn't wait for workers that are slow to wake: it takes their tasks.
#define _GNU_SOURCE
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "runtime.h"

// Long enough to bridge the gaps between steps and between back-to-back requests. After it, a worker sleeps.
enum { SPIN_NANOSECONDS = 300000, SPINS_PER_CLOCK_READING = 64 };

typedef struct {
  _Alignas(128) _Atomic int64_t next;
  int64_t end;
} Range;

static struct {
  _Alignas(128) _Atomic uint32_t generation;  // odd while a job is open to workers
  RegblockRequest *request;
  RegblockTask *task;
  const RegblockWord *words;
  const RegblockSlot *scratch;
  int64_t threads;
  _Alignas(128) _Atomic int inside;  // workers that may be reading the job
  _Alignas(128) _Atomic int sleepers;
  _Alignas(128) atomic_flag busy;
  int64_t workers;
} pool;
static Range ranges[REGBLOCK_MOST_THREADS];

// The CPU for each thread of a job, once a session has asked for that. Entry 0 is left free for the caller.
static int places[REGBLOCK_MOST_THREADS];
static _Atomic int place_count;

REGBLOCK_EXPORT void regblock_pool_pin(const int *cpus, int count) {
  for (int index = 0; index < count; ++index) __atomic_store_n(&places[index], cpus[index], __ATOMIC_RELAXED);
  place_count = count;
}

// If the kernel refuses, as when the CPU has left the process's cpuset, the thread stays where it may run.
static void take_place(int64_t thread, int *current) {
  int count = place_count, cpu = count ? __atomic_load_n(&places[thread % count], __ATOMIC_RELAXED) : -1;
  if (cpu == *current) return;
  unsigned long mask[cpu / 64 + 1];
  for (int word = 0; word <= cpu / 64; ++word) mask[word] = word == cpu / 64 ? 1UL << cpu % 64 : 0;
  syscall(SYS_sched_setaffinity, 0, sizeof mask, mask);
  *current = cpu;
}

static void forget_workers(void) {
  pool.workers = pool.inside = pool.sleepers = pool.generation = place_count = 0;
  atomic_flag_clear(&pool.busy);
}

// A child process has none of its parent's threads, and starts its own. They are not pinned, or every child of a
// forking server would crowd onto the same cores.
__attribute__((constructor)) static void restart_after_fork(void) { __register_atfork(0, 0, forget_workers, 0); }

static void relax(void) {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __builtin_arm_yield();
#endif
}

static int64_t nanoseconds(void) { return regblock_clock(0); }

// A thread's own range first, so that it meets the same data in one step after another.
static void take_tasks(int64_t thread) {
  for (int64_t turn = 0; turn < pool.threads; ++turn) {
    Range *range = &ranges[(thread + turn) % pool.threads];
    for (int64_t task; range->next < range->end && (task = range->next++) < range->end;)
      pool.task(pool.request, task, pool.scratch[thread].data, pool.words);
  }
}

static void await_change(uint32_t seen, int64_t spin_until) {
  for (int spins = 0; pool.generation == seen; ++spins) {
    relax();
    if (spins % SPINS_PER_CLOCK_READING == 0 && nanoseconds() > spin_until) {
      ++pool.sleepers;
      syscall(SYS_futex, &pool.generation, FUTEX_WAIT_PRIVATE, seen, 0, 0, 0);
      --pool.sleepers;
    }
  }
}

static void *work(void *argument) {
  int cpu = -1;
  for (int64_t thread = (int64_t)argument, spin_until = 0;;) {
    take_place(thread, &cpu);
    uint32_t seen = pool.generation;
    if (seen % 2) {
      ++pool.inside;
      _Bool is_wanted = pool.generation == seen && thread < pool.threads;
      if (is_wanted) take_tasks(thread);
      --pool.inside;
      if (is_wanted) spin_until = nanoseconds() + SPIN_NANOSECONDS;
    } else if (thread < __atomic_load_n(&pool.threads, __ATOMIC_RELAXED)) {
      spin_until = nanoseconds() + SPIN_NANOSECONDS;  // it woke too late for one step, so stay for the next
    }
    await_change(seen, spin_until);
  }
}

// Workers take no signals, so that Ctrl-C reaches a thread of the program's own. Faults must stay deliverable.
static void start_workers(int64_t count) {
  sigset_t blocked, previous;
  sigfillset(&blocked);
  sigdelset(&blocked, SIGILL), sigdelset(&blocked, SIGSEGV), sigdelset(&blocked, SIGBUS), sigdelset(&blocked, SIGFPE);
  pthread_sigmask(SIG_SETMASK, &blocked, &previous);
  for (pthread_t thread; pool.workers < count && !pthread_create(&thread, 0, work, (void *)(pool.workers + 1));)
    pthread_detach(thread), ++pool.workers;
  pthread_sigmask(SIG_SETMASK, &previous, 0);
}

void regblock_pool_run(RegblockRequest *request, int64_t threads, int64_t tasks, const RegblockSlot *scratch,
                       RegblockTask *task, const RegblockWord *words) {
  if (threads < 2 || atomic_flag_test_and_set(&pool.busy)) {
    for (int64_t index = 0; index < tasks; ++index) task(request, index, scratch->data, words);
    return;
  }
  if (pool.workers < threads - 1) start_workers(threads - 1);
  pool.request = request, pool.task = task, pool.words = words, pool.scratch = scratch;
  __atomic_store_n(&pool.threads, threads, __ATOMIC_RELAXED);
  for (int64_t thread = 0; thread < threads; ++thread) {
    atomic_store_explicit(&ranges[thread].next, tasks * thread / threads, memory_order_relaxed);
    ranges[thread].end = tasks * (thread + 1) / threads;
  }
  ++pool.generation;
  if (pool.sleepers) syscall(SYS_futex, &pool.generation, FUTEX_WAKE_PRIVATE, REGBLOCK_MOST_THREADS, 0, 0, 0);
  take_tasks(0);
  ++pool.generation;
  for (int spins = 1; pool.inside; ++spins) spins % 4096 ? relax() : (void)sched_yield();
  atomic_flag_clear(&pool.busy);
}
