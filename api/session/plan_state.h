// What lies behind Plan and Launch.
#pragma once

#include <memory>

#include "api/session/bucket_table.h"
#include "api/session/request.h"
#include "api/session/session_state.h"
#include "api/session/signature.h"
#include "jit/launch/launch_block.h"

namespace kiln {

struct Plan::State {
  State(std::shared_ptr<SessionState> owner, const Graph& graph, const PlanOptions& options);

  // Only the first call for a bucket may load or compile.
  const Executable& executable(Values symbols, int device) {
    const Executable* known = executables_.find(request->bucket(symbols));
    return known != nullptr ? *known : load(symbols, device);
  }

  // Needs no GPU if the session names one.
  std::size_t workspace_bytes(Values symbols, int device);
  // The one device that the views lie on, which may be current_device.
  int device_of(Signature::Views views) const;
  void execute(Signature::Views views, Stream stream, Workspace workspace);

  const std::shared_ptr<SessionState> session;
  const std::shared_ptr<const Request> request;
  const Signature signature;

 private:
  const Executable& load(Values symbols, int device);

  BucketTable executables_;
};

struct Launch::State {
  std::shared_ptr<SessionAccess::PlanState> plan;  // owns the block's executable
  LaunchBlock block;
};

// Throws Error (invalid_argument) unless the workspace serves a launch that needs this much.
void check_workspace(const Workspace& workspace, std::size_t needed);

}  // namespace kiln
