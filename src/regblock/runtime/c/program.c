// Requests. Each has memory of its own, so one program serves many threads at once.
#include <stdlib.h>
#include <string.h>

#include "runtime.h"

enum { MOST_IDLE_REQUESTS = 64 };

struct RegblockProgram {
  RegblockEntry *entry;
  const RegblockSignature *signature;
  void **weights;
  RegblockTensors *accelerator_weights;
  uint64_t draws;
  RegblockRequest *idle[MOST_IDLE_REQUESTS];
};

// Followed in memory by the tables that `request` points to.
typedef struct {
  RegblockRequest request;
  RegblockSlot *scratch;  // one for each thread
  int64_t scratch_count;
  void **given_outputs;
} Workspace;

static void *allocate(RegblockRequest *request, int64_t bytes) {
  void *block = regblock_has_failed(request) ? 0 : regblock_allocate(bytes);
  if (!block) regblock_fail(request, REGBLOCK_OUT_OF_MEMORY, bytes, 0, 0, 0);
  return block;
}

// A capacity is one more than the bytes held, and 0 for none. With guard pages, a block is never reused.
static void grow_slot(RegblockRequest *request, RegblockSlot *slot, int64_t bytes) {
  regblock_release(slot->data);
  slot->data = allocate(request, bytes);
  slot->capacity = slot->data && !regblock_uses_guard_pages() ? bytes + 1 : 0;
}

static void allocate_output(RegblockRequest *request, int64_t index, int64_t bytes) {
  if (!request->outputs[index]) request->outputs[index] = allocate(request, bytes);
}

static void parallel(RegblockRequest *request, int64_t tasks, int64_t bytes, RegblockTask *task, const RegblockWord *words) {
  RegblockSlot *scratch = ((Workspace *)request)->scratch;
  int64_t threads = tasks < request->threads ? tasks : request->threads;
  for (int64_t thread = 0; thread < threads; ++thread)
    if (bytes && (uint64_t)bytes >= (uint64_t)scratch[thread].capacity) grow_slot(request, &scratch[thread], bytes);
  if (!regblock_has_failed(request)) regblock_pool_run(request, threads, tasks, scratch, task, words);
}

static RegblockRequest *new_request(const RegblockProgram *program, int64_t threads) {
  const RegblockSignature *counts = program->signature;
  int64_t words = counts->inputs + 2 * counts->outputs + counts->extents + 2 * (counts->slots + threads);
  Workspace *workspace = calloc(1, sizeof(Workspace) + words * sizeof(RegblockWord));
  if (!workspace) return 0;
  RegblockRequest *request = &workspace->request;
  request->inputs = (void **)(workspace + 1);
  request->outputs = request->inputs + counts->inputs;
  workspace->given_outputs = request->outputs + counts->outputs;
  request->extents = (int64_t *)(workspace->given_outputs + counts->outputs);
  request->slots = (RegblockSlot *)(request->extents + counts->extents);
  workspace->scratch = request->slots + counts->slots, workspace->scratch_count = threads;
  request->weights = program->weights;
  request->grow_slot = grow_slot, request->allocate_output = allocate_output, request->parallel = parallel;
  return request;
}

static void release_tensors(RegblockTensors *tensors) {
  if (tensors) tensors->release(tensors);
}

static void free_request(RegblockRequest *request) {
  if (!request) return;
  release_tensors(request->accelerator.temporaries);
  Workspace *workspace = (Workspace *)request;
  for (RegblockSlot *slot = request->slots; slot < workspace->scratch + workspace->scratch_count; ++slot)
    regblock_release(slot->data);
  free(workspace);
}

RegblockProgram *regblock_program_open(RegblockEntry *entry, const RegblockSignature *signature, void **weights) {
  RegblockProgram *program = calloc(1, sizeof *program);
  if (!program) return 0;
  program->entry = entry, program->signature = signature, program->weights = weights;
  RegblockRequest *request = signature->accelerator_weights ? regblock_request_begin(program, 1) : 0;
  if (request) {  // without its weights, each region runs on the CPU
    request->accelerator.loading = signature->accelerator_weights;
    entry(request);
    program->accelerator_weights = request->accelerator.weights;
    free_request(request);
  }
  return program;
}

void regblock_program_close(RegblockProgram *program) {
  for (int index = 0; index < MOST_IDLE_REQUESTS; ++index) free_request(program->idle[index]);
  release_tensors(program->accelerator_weights);
  free(program);
}

RegblockRequest *regblock_request_begin(RegblockProgram *program, int64_t threads) {
  RegblockRequest *request = 0;
  for (int index = 0; index < MOST_IDLE_REQUESTS && !request; ++index)
    request = __atomic_exchange_n(&program->idle[index], 0, __ATOMIC_ACQUIRE);
  if (!request || ((Workspace *)request)->scratch_count < threads) {
    free_request(request);
    if (!(request = new_request(program, threads))) return 0;
  }
  request->threads = threads, request->draws = &program->draws;
  request->outcome.status = REGBLOCK_OK;
  request->accelerator.weights = program->accelerator_weights, request->accelerator.counters = (RegblockCounters){0};
  for (int64_t index = 0; index < program->signature->outputs; ++index) request->outputs[index] = 0;
  return request;
}

void regblock_request_run(RegblockProgram *program, RegblockRequest *request) {
  void **given = ((Workspace *)request)->given_outputs;
  int64_t outputs = program->signature->outputs;
  for (int64_t index = 0; index < outputs; ++index) given[index] = request->outputs[index];
  program->entry(request);
  for (int64_t index = 0; regblock_has_failed(request) && index < outputs; ++index) {
    if (!given[index]) regblock_release(request->outputs[index]);
    request->outputs[index] = 0;
  }
}

void regblock_request_end(RegblockProgram *program, RegblockRequest *request) {
  // After running out of memory, give back what the request had got.
  for (int index = 0; index < MOST_IDLE_REQUESTS && request->outcome.status != REGBLOCK_OUT_OF_MEMORY; ++index) {
    RegblockRequest *none = 0;
    if (__atomic_compare_exchange_n(&program->idle[index], &none, request, 0, __ATOMIC_RELEASE, __ATOMIC_RELAXED)) return;
  }
  free_request(request);
}
