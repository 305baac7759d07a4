"""Streams an answer with OpenAI's client: python examples/chat.py URL QUESTION"""

import os
import sys

from openai import OpenAI


def main(url: str, question: str) -> None:
    client = OpenAI(base_url=f"{url}/v1", api_key=os.environ.get("SPECDECODE_API_KEY", "unused"))
    stream = client.chat.completions.create(
        model=client.models.list().data[0].id,
        messages=[{"role": "user", "content": question}],
        max_tokens=200,
        temperature=0,
        stream=True,
        stream_options={"include_usage": True},
    )
    for chunk in stream:
        for choice in chunk.choices:
            print(choice.delta.content or "", end="", flush=True)
        if chunk.usage and (details := chunk.usage.completion_tokens_details):
            accepted = details.accepted_prediction_tokens
            print(f"\n\n{chunk.usage.completion_tokens} tokens, {accepted} of them from the draft")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
