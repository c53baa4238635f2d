# Shared with each saved config.yaml: the schema, and Hydra settings that disable its own logs and config copies.
defaults:
  - orchestrator_schema
  - _self_

hydra:
  output_subdir: null
  job:
    chdir: false
  run:
    dir: ${orchestrator.run_directory:${output.dir},outputs/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}}
  sweep:
    dir: multirun/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
  help:
    template: |
      Run a Hugging Face model over a data set.

        python -m orchestrator strategy=pipeline model=t5 world=4
        python -m orchestrator model=smollm2 input.path=questions.jsonl input.chat=true output.dir=runs/a
        python -m orchestrator -m strategy=pipeline,tensor world=2,4 input.path=news.txt
        python -m orchestrator mode=plan model.name=./config-directory device=cuda planner.memory=80GiB
        python -m orchestrator --config-dir conf +experiment=NAME

      Groups (group=option):

      $APP_CONFIG_GROUPS
      Common keys (key=value):

      model.name        a hub name or a directory
      input.path        .jsonl, .json, .csv, .tsv, .parquet, .txt, or - for standard input
      input.template    builds the prompt from a row's fields: "input.template='Q: {question}'"
      metric            exact_match, accuracy, bleu or chrf, against the field input.reference
      task              generate, score, classify, embed, fill_mask or forward
      mode              run, plan, verify or export
      generation.*      transformers' names: max_new_tokens, num_beams, do_sample, ...
      world, replicas   the total number of ranks, and of model copies
      dtype             float32, bfloat16, float16, float8 or int8
      planner.memory    each rank's budget, such as 2GiB
      output.dir        the same job resumes there

      --cfg job lists every key. --config-dir adds your own configs. -m sweeps over values, and writes summary.csv.
