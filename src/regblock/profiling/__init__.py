"""Where a request's time goes: `regblock bench` and `InferenceSession.profile`. docs/profiling.md gives the method."""
