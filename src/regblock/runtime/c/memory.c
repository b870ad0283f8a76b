// Memory for temporaries and outputs.
//
// malloc hands large blocks back to the kernel, and faulting them in again can take longer than the request that
// fills them. So released blocks wait here for reuse, up to a fixed total.
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "runtime.h"

enum { ALIGNMENT = 64, SMALLEST_KEPT = 16 << 10, MOST_KEPT = 128 << 20, CLASSES = 4 * 64 };
static const int64_t LARGEST = 1L << 46;

// Lies directly before its block.
typedef struct Header {
  void *start;
  int64_t capacity;
  struct Header *next;
} __attribute__((packed)) Header;

static Header *kept[CLASSES];
static int64_t kept_bytes;
static _Bool locked, guard_pages;

static void lock(void) {
  while (__atomic_test_and_set(&locked, __ATOMIC_ACQUIRE)) {}
}

static void unlock(void) { __atomic_clear(&locked, __ATOMIC_RELEASE); }

__attribute__((constructor)) static void hold_lock_across_fork(void) { __register_atfork(lock, unlock, unlock, 0); }

void regblock_use_guard_pages(void) { guard_pages = 1; }
_Bool regblock_uses_guard_pages(void) { return guard_pages; }

// There are four classes of size to each doubling. Rounds `bytes` up to its class.
static int size_class(int64_t *bytes) {
  int shift = 61 - __builtin_clzl(*bytes - 1);
  int64_t quarters = ((*bytes - 1) >> shift) + 1;
  *bytes = quarters << shift;
  return 4 * shift + quarters - 5;
}

static void *with_header(void *block, void *start, int64_t capacity) {
  ((Header *)block)[-1] = (Header){start, capacity, 0};
  return block;
}

static void *allocate_guarded(int64_t bytes) {
  int64_t page = sysconf(_SC_PAGESIZE), usable = (bytes + sizeof(Header) + page - 1) / page * page;
  char *start = mmap(0, usable + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED || mprotect(start + usable, page, PROT_NONE)) return 0;
  memset(start, 0xFF, usable);
  return with_header(start + usable - bytes, start, usable + page);
}

void *regblock_allocate(int64_t bytes) {
  if (bytes < 0 || bytes > LARGEST) return 0;
  if (guard_pages) return allocate_guarded(bytes);
  if (bytes >= SMALLEST_KEPT && bytes <= MOST_KEPT) {
    Header **list = &kept[size_class(&bytes)];
    lock();
    Header *header = *list;
    if (header) *list = header->next, kept_bytes -= bytes;
    unlock();
    if (header) return header + 1;
  }
  // malloc starts every large block at the same place in a page. A kernel that walks several of them in step would
  // then use one cache set for all, so each starts some lines further on than the last.
  static uint64_t turn;
  int64_t skipped = bytes < SMALLEST_KEPT ? 0 : __atomic_add_fetch(&turn, 11, __ATOMIC_RELAXED) % 64 * ALIGNMENT;
  int64_t before = sizeof(Header) + ALIGNMENT + skipped;
  char *start = malloc(bytes + before);
  return start ? with_header((void *)((uint64_t)(start + before) & -ALIGNMENT), start, bytes) : 0;
}

static void free_kept(void) {
  for (Header **list = kept; list < kept + CLASSES; ++list)
    for (Header *header; (header = *list); free(header->start)) *list = header->next;
  kept_bytes = 0;
}

void regblock_release(void *block) {
  if (!block) return;
  Header *header = (Header *)block - 1;
  int64_t bytes = header->capacity;
  if (guard_pages) {
    munmap(header->start, bytes);
  } else if (bytes < SMALLEST_KEPT || bytes > MOST_KEPT) {
    free(header->start);
  } else {
    Header **list = &kept[size_class(&bytes)];
    lock();
    if (kept_bytes + bytes > MOST_KEPT) free_kept();  // sizes that are no longer asked for must not stay for ever
    header->next = *list, *list = header, kept_bytes += bytes;
    unlock();
  }
}
