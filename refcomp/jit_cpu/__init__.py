"""The CPU back end: default rules, an LLVM emitter and a thread pool."""
