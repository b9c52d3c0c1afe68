// NCCL for a job of one rank, whose collectives are each one short kernel.
#include "card.h"

#include <nccl.h>

struct ncclComm {};

static ncclResult_t collective(const char* name, cudaStream_t stream) { return launch(stream, name), ncclSuccess; }

extern "C" {

ncclResult_t ncclGetVersion(int* version) { return *version = NCCL_VERSION_CODE, ncclSuccess; }
ncclResult_t ncclGetUniqueId(ncclUniqueId* id) { return *id = {}, ncclSuccess; }

ncclResult_t ncclCommInitRankConfig(ncclComm_t* group, int ranks, ncclUniqueId, int, ncclConfig_t*) {
  if (ranks != 1) return complain("NCCL was asked for several ranks"), ncclInvalidUsage;
  return *group = new ncclComm, ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t* error) { return *error = ncclSuccess; }
ncclResult_t ncclCommFinalize(ncclComm_t) { return ncclSuccess; }
ncclResult_t ncclCommDestroy(ncclComm_t group) { return delete group, ncclSuccess; }
ncclResult_t ncclCommAbort(ncclComm_t group) { return ncclCommDestroy(group); }
ncclResult_t ncclGroupStart() { return ncclSuccess; }
ncclResult_t ncclGroupEnd() { return ncclSuccess; }

ncclResult_t ncclAllReduce(const void*, void*, size_t, ncclDataType_t, ncclRedOp_t, ncclComm_t, cudaStream_t stream) { return collective(__func__, stream); }
ncclResult_t ncclAllGather(const void*, void*, size_t, ncclDataType_t, ncclComm_t, cudaStream_t stream) { return collective(__func__, stream); }
ncclResult_t ncclBcast(void*, size_t, ncclDataType_t, int, ncclComm_t, cudaStream_t stream) { return collective(__func__, stream); }
ncclResult_t ncclBroadcast(const void*, void*, size_t, ncclDataType_t, int, ncclComm_t, cudaStream_t stream) { return collective(__func__, stream); }
}
