#!/usr/bin/env bash
# Git starts its own helpers as `git`, and finds this first. The real one is beside it, as `git-itself`.
#
# Over every transport a push has pack-objects make what it sends, and tells it what the remote has said that it lacks.
# Those objects are shown to aforge, and the pack is made only if aforge agrees.
git() { (exec -a git "${0%/*}/git-itself" "$@"); }

if [[ $1 != pack-objects || " $* " != *" --all-progress-implied "* || " $* " != *" --revs "* ]]; then
  exec -a git "${0%/*}/git-itself" "$@"
fi

set -o pipefail
revisions=$(cat)
exec 3<> "/dev/tcp/127.0.0.1/$AFORGE_PUSH_PORT" || exit
if git --no-replace-objects rev-list --objects --in-commit-order --topo-order --reverse --stdin <<< "$revisions" |
  git --no-replace-objects cat-file --batch='%(objecttype) %(objectname) %(objectsize) %(rest)' >&3; then
  echo end >&3
else
  echo failed >&3
fi
IFS= read -r answer <&3
exec 3>&-
if [[ $answer != allowed ]]; then
  echo "aforge refused this push: ${answer:-it gave no answer}" >&2
  exit 1
fi
exec -a git "${0%/*}/git-itself" "$@" <<< "$revisions"
