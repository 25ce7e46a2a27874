"""The HTTP endpoint: OpenAI's Chat Completions and Responses, and Anthropic's Messages.

It translates each API's requests into `ChatRequest`s, for the session that the request's key names.
Nothing here imports torch or transformers.
"""
