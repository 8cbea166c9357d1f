# Keeps DeepSeek Harness from attaching its session log and package list to each request.
- { id: session-log-deepseek, disabled: true }
- { id: plugin-package-inventory-deepseek, disabled: true }
