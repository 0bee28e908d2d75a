/* Kiln's C interface: the session, plans and launches of session.h and plan.h, with graphs as JSON.
 *
 * Each function that can fail returns a status, and kiln_last_error() has the message. Strings and arrays are
 * read only during the call. Handles may be freed in any order, and freeing null does nothing. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "kiln/export.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum kiln_status {
  KILN_OK = 0,
  KILN_INVALID_GRAPH = 1,    /* the graph breaks a rule or a limit */
  KILN_INVALID_ARGUMENT = 2, /* a tensor, size, name or option does not fit the graph or the call */
  KILN_UNSUPPORTED = 3,      /* the request is valid, but no engine serves it on this GPU */
  KILN_NOT_CACHED = 4,       /* the plan is not in the cache, and compiling is forbidden */
  KILN_COMPILER = 5,         /* NVRTC is missing, or it failed */
  KILN_DEVICE = 6,           /* there is no driver or GPU, or a driver call failed */
  KILN_STORAGE = 7,          /* a call whose job is to read or change the cache could not */
  KILN_INTERNAL = 8,         /* a bug in Kiln */
  KILN_OUT_OF_MEMORY = 9     /* on the host */
} kiln_status;

enum { KILN_F32, KILN_F16, KILN_BF16, KILN_E4M3, KILN_E5M2, KILN_E2M1, KILN_E8M0, KILN_I32, KILN_BOOL };
enum { KILN_LOG_DEBUG, KILN_LOG_INFO, KILN_LOG_WARNING, KILN_LOG_ERROR };
enum { KILN_CURRENT_DEVICE = -1 };

/* Sessions and plans are safe to share between threads. A launch is for one thread at a time. */
typedef struct kiln_session kiln_session;
typedef struct kiln_plan kiln_plan;
typedef struct kiln_launch kiln_launch;

/* The same type as cudaStream_t and CUstream. */
typedef struct CUstream_st* kiln_stream;

/* What is left zero comes from the environment. */
typedef struct kiln_session_options {
  size_t size;           /* sizeof(kiln_session_options), so that later versions can add fields */
  const char* cache_dir; /* else KILN_CACHE_DIR, else "kiln" in the user's cache folder */
  const char* gpu;       /* a name such as "h100"; else the GPU present */
  const char* mode;      /* "own", "best" or "fallback"; else KILN_MODE, else "best" */
  int never_compile;     /* a miss is KILN_NOT_CACHED, as with KILN_COMPILE=never */
  /* Receives warnings, or what KILN_LOG asks for: from any thread that uses the session, one at a time. */
  void (*log)(void* context, int level, const char* message);
  void* log_context;
} kiln_session_options;

typedef struct kiln_tensor {
  const void* data;
  int dtype;  /* KILN_BF16, ... */
  int device; /* an ordinal, or KILN_CURRENT_DEVICE */
  size_t rank;
  const int64_t* shape;
  const int64_t* stride; /* in elements; null for row-major */
} kiln_tensor;

/* The value of one of a graph's symbols. */
typedef struct kiln_dim {
  const char* symbol;
  int64_t value;
} kiln_dim;

typedef struct kiln_counters {
  int64_t hits;     /* plans found in memory or in the cache */
  int64_t misses;   /* plans built */
  int64_t compiles; /* kernels compiled */
} kiln_counters;

/* One cached plan. The strings last until the visitor returns. */
typedef struct kiln_plan_info {
  const char* key;
  const char* name; /* the graph's */
  const char* plan; /* "engine[knob=value,...]" */
  const char* gpu;
  const char* sizes; /* "m=65..128" */
} kiln_plan_info;

/* One pin. The strings last until the visitor returns. */
typedef struct kiln_pin_info {
  const char* key;
  const char* name; /* the graph's */
  const char* plan;
  const char* gpu;
  const char* sizes;
  const char* fault; /* why the plan no longer builds, or "" */
} kiln_pin_info;

KILN_API const char* kiln_version(void);

/* The message of this thread's latest failure, or "". It lasts until the thread's next failure. */
KILN_API const char* kiln_last_error(void);

/* `options` may be null. Functions that make a handle set it to null when they fail. */
KILN_API kiln_status kiln_session_create(const kiln_session_options* options, kiln_session** session);
KILN_API void kiln_session_free(kiln_session* session);

/* Compiles the graph into the cache, for the values in its "dims". It needs no GPU if one is named. */
KILN_API kiln_status kiln_session_warm(const kiln_session* session, const char* graph_json);
/* As kiln_session_warm, but first times the candidates on scratch memory, and stores the fastest. */
KILN_API kiln_status kiln_session_tune(const kiln_session* session, const char* graph_json);
KILN_API kiln_status kiln_session_list(const kiln_session* session,
                                       void (*visit)(void* context, const kiln_plan_info* plan),
                                       void* context);
/* Removes the plan whose key starts with `key`. */
KILN_API kiln_status kiln_session_clear(const kiln_session* session, const char* key);
KILN_API kiln_status kiln_session_clear_all(const kiln_session* session);
KILN_API kiln_status kiln_session_counters(const kiln_session* session, kiln_counters* counters);

/* Makes `plan` the choice for each bucket that the graph's "dims" fall in. */
KILN_API kiln_status kiln_session_pin(const kiln_session* session, const char* graph_json, const char* plan);
KILN_API kiln_status kiln_session_pins(const kiln_session* session,
                                       void (*visit)(void* context, const kiln_pin_info* pin), void* context);
/* Removes the pin whose key starts with `key`. */
KILN_API kiln_status kiln_session_unpin(const kiln_session* session, const char* key);

/* `name` forces a plan, "engine[knob=value,...]", and may be null. */
KILN_API kiln_status kiln_plan_create(const kiln_session* session, const char* graph_json, const char* name,
                                      kiln_plan** plan);
KILN_API void kiln_plan_free(kiln_plan* plan);

KILN_API kiln_status kiln_plan_workspace_bytes(const kiln_plan* plan, const kiln_dim* dims, size_t dim_count,
                                               size_t* bytes);
/* Enough for all sizes up to `dims`. */
KILN_API kiln_status kiln_plan_max_workspace_bytes(const kiln_plan* plan, const kiln_dim* dims,
                                                   size_t dim_count, size_t* bytes);

/* Checks the tensors (inputs, then outputs, as declared) against the graph, and launches. The workspace is
 * device memory aligned to 256 bytes, and may be null where none is needed. */
KILN_API kiln_status kiln_plan_execute(const kiln_plan* plan, const kiln_tensor* tensors, size_t tensor_count,
                                       kiln_stream stream, void* workspace, size_t workspace_bytes);

/* Prepares a parameter block. `dims` gives every symbol a value. */
KILN_API kiln_status kiln_launch_create(const kiln_plan* plan, const kiln_dim* dims, size_t dim_count,
                                        int device, kiln_launch** launch);
KILN_API void kiln_launch_free(kiln_launch* launch);

/* Checks only the number and the alignment of the addresses. */
KILN_API kiln_status kiln_launch_run(kiln_launch* launch, const void* const* addresses, size_t address_count,
                                     kiln_stream stream, void* workspace, size_t workspace_bytes);
/* Changes some symbols and keeps the kernels. Sizes that they cannot serve are refused, with no change. */
KILN_API kiln_status kiln_launch_resize(kiln_launch* launch, const kiln_dim* dims, size_t dim_count);
KILN_API kiln_status kiln_launch_workspace_bytes(const kiln_launch* launch, size_t* bytes);

#ifdef __cplusplus
}
#endif
