"""Every check that heldout itself reports, as {section title: {check id: description}}.

This table is only documentation: `make docs` writes docs/reference/checks.md from it. The checks of
the guards, which are the callbacks that watch training, are in `heldout_callbacks.catalogue`.
"""

CHECKS = {
    "Reading the data": {
        "error-cells": "Cells of a sheet show an error such as #DIV/0!, and are taken as missing.",
        "images-read": "Says what an image folder's layout was taken to mean: its classes and its "
        "splits.",
        "json-list": "The rows were read from one list inside a JSON object.",
        "lookalike-labels": "Two labels differ only in case or punctuation, and are taken as two.",
        "many-categories": "A column has so many categories that the rarest share one code.",
        "missing-code": "A value such as -999 recurs far from the others, and is likely a code "
        "for missing.",
        "missing-target": "Rows without a target are left unused.",
        "missing-time": "Rows without a time are left unused.",
        "mixed-bit-depths": "Images of several bit depths were brought to one scale.",
        "multiline-cell": "In a file of one column, several lines in quotes were read as one row.",
        "na-target": "`NA` in the target column is taken as missing and not as a label, since the "
        "file also writes missing numbers as `NA`.",
        "numbers-as-text": "A column of amounts, such as `12.5 kg`, is taken as categories.",
        "parts-not-read": "Some files of a folder or parts of a data set were not read, or their "
        "splits were not used.",
        "repeated-header": "The header recurs among the rows, and is left out there.",
        "row-id": "A column counts or names the rows, and is left out of the features.",
        "second-header": "A row of sub-headings below the header is left out.",
        "sheets-not-read": "Says which sheet of a workbook was read, and which were not.",
        "short-rows": "Rows lack their last fields, which are taken as empty.",
        "stray-quote": "A quote mark that would have swallowed rows is taken as text.",
        "task-guessed": "A target of whole numbers could be classes or a quantity, and one was "
        "chosen.",
        "text-column": "Says which column is read as text, or how many of its words are used.",
        "total-row": "A last row of totals is left out.",
        "twin-columns": "Two columns have one name and the same cells, and are read once.",
        "uncomputed-formulas": "Formulas of a workbook have no stored result, and are taken as "
        "missing.",
        "units-row": "A row of units below the header is left out.",
        "unknown-labels": "Held-out rows have labels that training lacks, or spells differently.",
        "unlisted-images": "Images that a folder's listing does not name are left unused.",
        "unreadable-cells": "Cells of a column of numbers, dates or durations could not be read, "
        "and are taken as missing.",
        "zero-weight": "Rows of weight 0 are left unused.",
    },
    "Texts and conversations": {
        "example-row": "Shows one training row as a language model sees it, with the scored part "
        "marked.",
        "truncated-responses": "Some responses are cut short or cut away at `data.max_tokens`, so "
        "their ends are neither learned nor scored.",
        "empty-responses": "Some rows have an empty response, and are left unused.",
        "empty-texts": "A tenth or more of the texts are empty.",
        "unknown-language": "A tenth or more of the texts are mostly unknown to the tokenizer.",
        "truncated-texts": "A tenth or more of the texts lose their end at `data.max_tokens`.",
    },
    "The split": {
        "new-test-set": "The data or a key of the split has changed so that a new test set was "
        "started.",
        "test-rows-changed": "Earlier test rows are now in other splits, or it could not be "
        "checked whether they are.",
        "time-split-moved": "Later rows were added, so the cuts in time moved forward past "
        "earlier test rows.",
        "records-disagree": "Two split records were made without each other and disagree, so the "
        "test rows of both are held out.",
        "records-not-compared": "A related split record was made elsewhere, and its snapshot is "
        "not on this machine.",
        "records-upgraded": "The split records of an earlier release disclosed data and were "
        "replaced. Earlier commits still hold them.",
        "rows-left-out": "A split by time leaves rows unused, because they lie in the gap between "
        "two splits, or outside the period that their group was given.",
        "no-test-split": "The source has no labelled test rows, so some were taken from its "
        "training rows.",
        "relatives-together": "Copies, near copies or files of one origin were kept in one split.",
        "init-from-leak": "The weights of `init_from` were trained on rows or groups that are now "
        "held out.",
        "test-rows-evaluated": "`evaluate` has scored some of the rows that `final` now scores.",
    },
    "Leaks and shifts, found before training": {
        "strongest-columns": "Gives a reference model's score with and without a table's "
        "strongest columns, when they do not look like a leak.",
        "target-in-inputs": "A few columns carry most of the score and may be unknown at "
        "prediction time, or a word or a picture's resolution gives the class away.",
        "groups-across-splits": "The score falls when the rows are split by a column, or by the "
        "start of an id, that the split ignores.",
        "undeclared-time": "The score falls when the rows are split in the order of a date or a "
        "counter, which suggests setting `data.time`.",
        "not-probed": "There were too few rows or groups to look for a leak through a column.",
        "not-audited": "A data module's rows cannot be audited.",
        "validation-in-training": "Validation rows have the same inputs as training rows.",
        "test-in-training": "Test rows have the same inputs as training rows.",
        "test-in-validation": "Test rows have the same inputs as validation rows.",
        "class-missing": "Only one of training and validation has some class.",
        "near-copies": "Held-out rows lie close to a few training rows.",
        "copies-within-split": "Training rows repeat, so that their effective number is smaller.",
        "conflicting-labels": "Rows with the same inputs have different targets.",
        "labels-swapped": "Validation classes look like other training classes.",
        "shift": "A column is distributed differently in validation and in training.",
        "target-shift": "The target is distributed differently in validation and in training.",
        "subgroup-missing": "A split lacks a value of a `data.subgroups` column.",
        "constant-column": "A column has one value in all the training rows.",
        "overlapping-rows": "Held-out or new texts share half or more of their own wording with a "
        "training row.",
        "contamination": "Counts the rows of the benchmark given by `--against` that overlap a "
        "row of the source.",
    },
    "The run": {
        "best-not-reproduced": "best.ckpt, loaded from disk, does not give the validation score "
        "that chose it, or cannot be loaded.",
        "resumed-on-other-batches": "The training loader did not repeat its batches, so a resumed "
        "run went on with new ones.",
        "unused-key": "An `optimizer.*` key was set, and the module's own `configure_optimizers` "
        "does not read it.",
        "no-better-than-trivial": "The validation score shows no skill beyond a model that "
        "ignores its inputs, or no gain over the starting weights.",
        "below-chance": "The validation score is far below that of a model that ignores its "
        "inputs.",
        "one-class-predicted": "The model predicts the same class for every validation row.",
        "worse-than-start": "Training made the starting weights worse.",
        "still-improving": "The monitored score was best at the last validation, and still moving.",
        "threshold-aim": "Says how many validation rows support the precision or recall that "
        "`threshold` asks for. It is a warning if that is not reached, or the rows are too few.",
    },
    "New rows, in `predict` and `evaluate`": {
        "own-rows": "Some rows of the file given to `evaluate` were in the run's own data, and are "
        "left out.",
        "own-rows-unknown": "Some rows are like the run's own, but are scored as new: the data "
        "repeats by nature, or some of them have other targets.",
        "trained-groups": "How many of the file's groups the run trained on; those are scored "
        "apart.",
        "overlapping-rows": "Some texts overlap a training row, and are scored apart; or that "
        "could not be checked.",
        "missing-weight": "The new file lacks the column of weights, or some of its rows have no "
        "positive weight.",
        "missing-target": "Some new rows have no target, and are left out of the scores.",
        "missing-group": "The new file lacks the group column, so its rows are taken as "
        "independent.",
        "unknown-labels": "Some new rows have a label that the run does not know.",
        "no-labels": "Without labels, concept shift cannot be seen.",
        "few-rows": "There are too few validation or new rows to see any but large changes.",
        "unlike-rows": "Some new rows resemble no validation row, so the expected score leaves "
        "them out or is not given.",
        "undefined-score": "A score is undefined, as AUROC is when the new rows are all of one "
        "class.",
        "empty-column": "A column of the new rows is empty far more often than in training.",
        "constant-column": "A column that had many different numbers holds one number in many of "
        "the new rows.",
        "out-of-range": "A column's new numbers are on another scale, or lie outside the training "
        "range.",
        "unseen-categories": "Many new rows hold a category that the model does not know.",
        "truncated-prompts": "Some prompts to be answered are too long for the model, and lose "
        "their start.",
        "unfamiliar-images": "New images have a bit depth or a brightness that training did not "
        "have.",
        "written-differently": "A new column has another decimal mark or order of day and month "
        "than in training.",
    },
}
