"""The index that holds each file's token ids, so that a file is tokenized only once."""
