"""Has DeepSeek Harness resume a session and take one turn, against a mock model on loopback."""

import sys
from pathlib import Path

from deepseek_harness import DeepSeekHarness


def main(home: str, session_id: str, mock_url: str) -> None:
    with DeepSeekHarness(
        dsh_home=home,
        profile="sdk-minimal",
        cwd=home,
        patches=(str(Path(__file__).with_name("upstream-patch.yaml")),),
        base_url=mock_url,
        api_key="not-a-key",
        env={"DSH_TELEMETRY_DISABLED": "1"},
        request_timeout_seconds=60,
    ) as harness:
        result = harness.resume_session(session_id).run("Next.")
    print(result.final_response)
    if result.finish_reason != "completed":
        sys.exit(f"the turn ended with {result.events[-3:]}")


if __name__ == "__main__":
    main(*sys.argv[1:])
