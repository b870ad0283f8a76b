// How many threads repay starting: the physical cores in the affinity mask, but no more than a container pays for.
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "runtime.h"

enum { LONGEST = 4096 };

// The text is empty if the file can't be read.
static char *read_text(char text[LONGEST], const char *folder, const char *name) {
  snprintf(text, LONGEST, "%s/%s", folder, name);
  int file = open(text, O_RDONLY | O_CLOEXEC);
  int64_t length = file < 0 ? 0 : read(file, text, LONGEST - 1);
  if (file >= 0) close(file);
  text[length > 0 ? length : 0] = 0;
  return text;
}

// A core is known by the first of its hardware threads.
static int64_t physical_cores(const char *root, const RegblockCpuSet *cpus) {
  RegblockCpuSet allowed = {}, seen = {};
  if (cpus) allowed = *cpus;
  else syscall(SYS_sched_getaffinity, 0L, sizeof allowed, &allowed);
  int64_t count = 0;
  for (uint64_t cpu = 0; cpu < 8 * sizeof allowed; ++cpu) {
    if (!(allowed.words[cpu / 64] >> cpu % 64 & 1)) continue;
    char name[96], text[LONGEST];
    snprintf(name, sizeof name, "sys/devices/system/cpu/cpu%lu/topology/thread_siblings_list", cpu);
    uint64_t core = *read_text(text, root, name) ? strtol(text, 0, 10) % (8 * sizeof seen) : cpu;
    count += !(seen.words[core / 64] >> core % 64 & 1);
    seen.words[core / 64] |= 1UL << core % 64;
  }
  return count ?: 1;
}

// A control group's quota in cores, rounded up, for version 2 or 1. "max" and -1 both mean that there is none.
static int64_t quota(const char *group) {
  char text[LONGEST], *rest;
  int64_t allowed = strtol(read_text(text, group, "cpu.max"), &rest, 10), period = strtol(rest, 0, 10);
  if (!*text) {
    allowed = strtol(read_text(text, group, "cpu.cfs_quota_us"), 0, 10);
    period = strtol(read_text(text, group, "cpu.cfs_period_us"), 0, 10);
  }
  return allowed > 0 && period > 0 ? (allowed + period - 1) / period : REGBLOCK_MOST_THREADS;
}

int64_t regblock_usable_cores(const char *root, const RegblockCpuSet *cpus) {
  int64_t cores = physical_cores(root, cpus);
  char lines[LONGEST], group[LONGEST];
  // Each line is ID:CONTROLLERS:PATH. The quota of every group above the process's own binds it too.
  for (char *line = read_text(lines, root, "proc/self/cgroup"), *end; (end = strchr(line, '\n')); line = end + 1) {
    *end = 0;
    char *controllers = strchr(line, ':'), *path = controllers ? strchr(++controllers, ':') : 0;
    if (!path) continue;
    *path++ = 0;
    int top = snprintf(group, sizeof group, "%s/sys/fs/cgroup/%s", root, controllers);
    snprintf(group, sizeof group, "%s/sys/fs/cgroup/%s%s", root, controllers, path);
    for (char *slash = strchr(group, 0); slash >= group + top; slash = strrchr(group, '/')) {
      *slash = 0;
      int64_t limit = quota(group);
      if (limit < cores) cores = limit;
    }
  }
  return cores < REGBLOCK_MOST_THREADS ? cores : REGBLOCK_MOST_THREADS;
}
