"""Runs the gateway that TensorZero's wheel holds, and prints its base URL."""

import signal
import sys

from openai import OpenAI
from tensorzero import patch_openai_client

client = OpenAI(api_key="not-a-key")
patch_openai_client(client, config_file=sys.argv[1], async_setup=False)
print(client.base_url, flush=True)
signal.pause()
