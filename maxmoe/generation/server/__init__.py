"""A server with OpenAI's API, over the engine. It needs the extra `serve`."""
