"""The LLM runtime behind `specdecode serve`."""
