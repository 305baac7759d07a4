# No draft model: drafts come from earlier text, which suits editing, extraction and summaries.
apiVersion: specdecode.dev/v1alpha1
kind: SpecDecodeDeployment
metadata:
  name: ngram
spec:
  device: cpu
  model:
    source: hf://HuggingFaceTB/SmolLM2-135M-Instruct
  speculation:
    algorithm: NGRAM
    draftTokens: 8
    ngram:
      minMatchWindow: 2
      scope: request # One user's text never drafts for another.
  resources:
    requests: {cpu: 250m, memory: 1Gi}
    limits: {memory: 2Gi}
