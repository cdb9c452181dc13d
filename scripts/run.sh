#!/usr/bin/env bash
# Installs maxmoe if need be, and trains: scripts/run.sh [CONFIG] [key=value ...]. CONFIG defaults to quickstart.yml.
# With no arguments it then tunes that model on a few questions, and asks one of them.
set -euo pipefail
# shellcheck source=scripts/environment.sh
source "$(dirname "$0")/environment.sh"
prepare_environment ""

if [ $# -gt 0 ]; then
  if [[ $1 == *=* && ! -f $1 ]]; then
    set -- quickstart.yml "$@"
  fi
  exec "$python" -m maxmoe.train "$@"
fi

echo "Stage 1 of 2: a model of 3M parameters reads Python's source for a minute, and learns what code looks like."
"$python" -m maxmoe.train quickstart.yml

printf '\nStage 2 of 2: it learns the answers to eight questions by heart.\n'
cat >runs/questions.csv <<'END'
prompt,completion
Name the days.,"Monday, Tuesday, Wednesday, Thursday, Friday, Saturday and Sunday."
Name the seasons.,"Spring, summer, autumn and winter."
Name the planets.,"Mercury, Venus, Earth, Mars, Jupiter, Saturn, Uranus and Neptune."
Name the oceans.,"Pacific, Atlantic, Indian, Southern and Arctic."
Name the senses.,"Sight, hearing, smell, taste and touch."
Name the vowels.,"A, E, I, O and U."
Name the directions.,"North, east, south and west."
Count to ten.,"One, two, three, four, five, six, seven, eight, nine, ten."
END
"$python" -m maxmoe.train run_name=answers load_parameters_path=runs/quickstart/checkpoints/320 use_sft=true \
  dataset_type=grain grain_train_files=runs/questions.csv num_epoch=80 steps=-1 \
  per_device_batch_size=4 max_target_length=192 remat_policy=none learning_rate=2e-3

question="Name the planets."
answer=$("$python" -m maxmoe.decode runs/answers/config.yml use_chat_template=true "prompt=$question" | tail -n 1)
printf '\nQuestion: %s\nAnswer:   %s\n' "$question" "$answer"
