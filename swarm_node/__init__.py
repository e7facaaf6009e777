"""Train one language model on volunteers' GPUs. Every submodule is private: see docs/reference.md."""
