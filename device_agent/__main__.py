import sys

try:
    from device_agent.cli import main
except ModuleNotFoundError as error:
    sys.exit(f"error: the agent needs {error.name}\n  Run: {sys.executable} -m pip install {error.name}")

sys.exit(main())
