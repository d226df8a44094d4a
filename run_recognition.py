"""Usage: accelerate launch run_recognition.py --dataset_name CORPUS --output_dir DIR [flags]"""

import sys

from klaam_pipeline.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
