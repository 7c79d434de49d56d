package main

import (
	"fmt"
	"os"

	"github.com/weir/weir/limiter/gateway"
)

type policyImportCommands struct {
	Envoy importEnvoyCommand `cmd:"" help:"Print the policy that does what these files of Envoy's rate-limit service do."`
}

type importEnvoyCommand struct {
	Files []string `arg:"" name:"file" help:"Configuration files. Those with the same domain are merged."`
}

// Run prints the notes on standard error as well, so that they are seen when the policy goes to a file.
func (c *importEnvoyCommand) Run(term terminal) error {
	var files []gateway.EnvoyFile
	for _, name := range c.Files {
		text, err := os.ReadFile(name)
		if err != nil {
			return err
		}
		files = append(files, gateway.EnvoyFile{Name: name, Text: text})
	}
	imported, notes, err := gateway.ImportEnvoy(files)
	if err != nil {
		return err
	}
	for _, note := range notes {
		fmt.Fprintln(term.err, harmless(note.String()))
	}
	_, err = term.out.Write(imported)
	return err
}
