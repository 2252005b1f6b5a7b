// The stand-in driver's one stream, which the other stand-ins queue their work on.
#pragma once

#include <functional>

// Work runs only when the stream is queried or waited for, and again until it returns true. Device
// memory can be touched only from inside it.
void StandInEnqueue(std::function<bool()> work);
// Runs the stream until it is empty.
void StandInDrain();
// The CUresult that any use of the GPU from this thread would give.
int StandInContextError();
// The GPU of the current context, as numbered without CUDA_VISIBLE_DEVICES.
int StandInDevice();
