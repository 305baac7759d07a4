"""The API process, whose life is in run.py. A request passes through these files in order:

public.py (route) → completions.py (one request's life) → schema.py (fields) → planning.py (jobs)
→ generation.py (the engine) → detokenizer.py (text) → replies.py (OpenAI's shapes).
"""
