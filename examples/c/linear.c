/* Calls Kiln from C: y = x w for any number of rows, run in both ways. */
#include <cuda_runtime_api.h>
#include <kiln/kiln.h>
#include <stdio.h>
#include <stdlib.h>

enum { M = 128, K = 512, N = 1024 };
enum { ONE = 0x3f80, SUM_OF_K_ONES = 0x4400 }; /* as the bits of a bf16 */

static const char graph[] =
    "{\"name\": \"linear\", \"dims\": {\"m\": [128]},"
    " \"inputs\": {\"x\": {\"dtype\": \"bf16\", \"shape\": [\"m\", 512]},"
    "              \"w\": {\"dtype\": \"bf16\", \"shape\": [512, 1024]}},"
    " \"ops\": [{\"op\": \"matmul\", \"in\": [\"x\", \"w\"], \"out\": [\"y\"]}],"
    " \"outputs\": {\"y\": {\"dtype\": \"bf16\"}}}";

static void stop(const char* message) {
  fprintf(stderr, "%s\n", message);
  exit(1);
}

static void check(kiln_status status) {
  if (status != KILN_OK) stop(kiln_last_error());
}

static void check_cuda(cudaError_t status) {
  if (status != cudaSuccess) stop(cudaGetErrorString(status));
}

static uint16_t* ones(size_t count) {
  void* memory = NULL;
  check_cuda(cudaMallocManaged(&memory, count * sizeof(uint16_t), cudaMemAttachGlobal));
  uint16_t* values = memory;
  for (size_t i = 0; i < count; ++i) values[i] = ONE;
  return values;
}

static void run(const kiln_session* session) {
  uint16_t *x = ones(M * K), *w = ones(K * N), *y = ones(M * N), *next_y = ones(M * N);
  const kiln_dim rows = {"m", M};
  kiln_plan* plan = NULL;
  size_t bytes = 0;
  void* workspace = NULL;
  check(kiln_plan_create(session, graph, NULL, &plan));
  check(kiln_plan_workspace_bytes(plan, &rows, 1, &bytes));
  check_cuda(cudaMalloc(&workspace, bytes));

  /* Checks each tensor against the graph, and reads m off them. */
  const kiln_tensor tensors[] = {{x, KILN_BF16, KILN_CURRENT_DEVICE, 2, (int64_t[]){M, K}, NULL},
                                 {w, KILN_BF16, KILN_CURRENT_DEVICE, 2, (int64_t[]){K, N}, NULL},
                                 {y, KILN_BF16, KILN_CURRENT_DEVICE, 2, (int64_t[]){M, N}, NULL}};
  check(kiln_plan_execute(plan, tensors, 3, NULL, workspace, bytes));

  /* Prepared once, then run by addresses alone. */
  kiln_launch* launch = NULL;
  check(kiln_launch_create(plan, &rows, 1, KILN_CURRENT_DEVICE, &launch));
  check(kiln_launch_run(launch, (const void*[]){x, w, next_y}, 3, NULL, workspace, bytes));

  check_cuda(cudaDeviceSynchronize());
  for (int i = 0; i < M * N; ++i) {
    if (y[i] != SUM_OF_K_ONES || next_y[i] != SUM_OF_K_ONES) stop("The results are wrong.");
  }
  puts("The results are right.");

  kiln_launch_free(launch);
  kiln_plan_free(plan);
  void* buffers[] = {x, w, y, next_y, workspace};
  for (int i = 0; i < 5; ++i) check_cuda(cudaFree(buffers[i]));
}

int main(void) {
  int gpus = 0;
  const int has_gpu = cudaGetDeviceCount(&gpus) == cudaSuccess && gpus > 0;
  const kiln_session_options options = {.size = sizeof options, .gpu = has_gpu ? NULL : "h100"};
  kiln_session* session = NULL;
  check(kiln_session_create(&options, &session));

  if (has_gpu) {
    run(session);
  } else {
    check(kiln_session_warm(session, graph));
    puts("There is no GPU here, so the graph was warmed for an h100.");
  }

  kiln_counters counters;
  check(kiln_session_counters(session, &counters));
  printf("Kernels compiled: %d. Plans found in the cache: %d.\n", (int)counters.compiles, (int)counters.hits);
  kiln_session_free(session);
  return 0;
}
