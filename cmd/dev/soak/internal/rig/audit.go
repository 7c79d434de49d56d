package rig

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/weir/weir/cmd/dev/soak/internal/history"
	"github.com/weir/weir/internal/auditlog"
)

// ReadAuditLogs puts each Weir's records of refusals in the history, up to the first one of lastUser. It
// is a problem if a log has not got that far.
func (r *Rig) ReadAuditLogs(h *history.History, lastUser string) (problems []string) {
	h.AuditLogs = map[string][]history.AuditRecord{}
	for _, name := range weirNames {
		records, err := readRefusals(string(auditlog.In(r.parts[name].dir)))
		last := slices.IndexFunc(records, func(record history.AuditRecord) bool { return record.User == lastUser })
		switch {
		case err != nil:
			problems = append(problems, fmt.Sprintf("the audit log of %s: %v", name, err))
		case last < 0:
			problems = append(problems, fmt.Sprintf("the audit log of %s has not caught up", name))
		default:
			records = records[:last]
		}
		h.AuditLogs[name] = records
	}
	return problems
}

// readRefusals reads the files itself, since a search might hide a record that was written twice.
func readRefusals(dir string) (records []history.AuditRecord, err error) {
	files, err := filepath.Glob(filepath.Join(dir, "*.jsonl"))
	if err != nil {
		return nil, err
	}
	for _, file := range files {
		data, err := os.ReadFile(file)
		if err != nil {
			return records, err
		}
		for line := range bytes.Lines(data) {
			var record auditlog.Record
			if err := json.Unmarshal(line, &record); err != nil {
				return records, err
			}
			if record.Action == "rate_limited" {
				records = append(records, history.AuditRecord{ID: record.ID, User: record.PersonID, Count: record.Count})
			}
		}
	}
	return records, nil
}
