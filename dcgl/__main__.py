from dcgl.cli import main

main()
